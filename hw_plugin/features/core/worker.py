"""What the runner derives from a loaded model: packed layers, towers and graphs."""

import inspect
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.model_states.interface import ModelState
from vllm.v1.worker.cpu.states import CPURequestState

from hw_plugin.config.model import chosen_key_count, dtype_of, halves_weights
from hw_plugin.config.subclassing import extend
from hw_plugin.features.sentence_transformers import layers as saved_layers
from hw_plugin.features.sentence_transformers import pooler as saved_pooler
from hw_plugin.features.slicing.pausable import checkpoint
from hw_plugin.graph.compiled import compiled_modules
from hw_plugin.graph.eager import LoweredForward
from hw_plugin.graph.runner import GraphRunner
from hw_plugin.hooks.worker import Runner, WorkerHooks
from hw_plugin.layers import (
    corrections,
    dynamic_rope,
    experts,
    linear,
    lora,
    pooling,
    recurrent,
    tower,
)
from hw_plugin.layers.tower_blocks import TowerBlocks
from hw_plugin.parallel import expert_parallel


class PackedLayers(WorkerHooks):
    def prepare(self) -> None:
        runner = self.runner
        for model, config in runner.networks():
            if config.use_mla:
                from hw_plugin.layers import latent_attention

                latent_attention.prepare_model(model, halves_weights(config))
            if chosen_key_count(config):
                from hw_plugin.layers import sparse_attention

                sparse_attention.prepare_model(model, dtype_of(config))
        if pooling_runner := runner.pooling_runner:
            saved_pooler.install(runner.model, runner.model_config)
            tasks = pooling_runner.get_supported_tasks(runner.model)
            pooling_runner.supported_tasks = frozenset(tasks)
        self.weights_changed(from_checkpoint=True)
        for model, _ in runner.networks():
            corrections.prepare_model(model)  # First, since one of them changes the routing.
            experts.prepare_model(model, expert_parallel.experts)
            dynamic_rope.prepare_model(model)
        lora.prepare_model(runner.model)
        if runner.pooling_runner is not None:
            pooling.prepare_model(runner.model)

    def weights_changed(self, from_checkpoint: bool) -> None:
        runner = self.runner
        prefill_only = set(runner.model.modules()) if runner.is_pooling_model else runner.towers()
        for model, config in runner.networks():
            linear.pack_model(model, halves_weights(config), prefill_only)
        recurrent.prepare_model(runner.model)
        if runner.pooling_runner is not None:
            if from_checkpoint:
                saved_layers.load_weights(pooling.modules(runner.model), runner.model_config)
            pooling.pack_heads(runner.model)
        for module in runner.model.modules():
            if hasattr(type(module), "derive_from_weights"):  # Some of those in models/.
                cast(Any, module).derive_from_weights()


class Towers(WorkerHooks):
    def prepare(self) -> None:
        runner = self.runner
        tower.prepare_model(runner.model, runner.model_state.encoder_runner)
        replays = not runner.model_config.enforce_eager
        self.blocks = TowerBlocks(runner.model, runner.towers(), replays, checkpoint)

    @staticmethod
    def applies(runner: Runner) -> object:
        return runner.supports_mm_inputs and runner.is_first_pp_rank

    def weights_changed(self, from_checkpoint: bool) -> None:
        self.blocks.clear()
        self.runner.reset_encoder_cache()
        self.runner.reset_mm_cache()

    def close(self) -> None:
        self.blocks.close()


class _WithTokenTypes(ModelState):
    """Always passes token_type_ids: vLLM omits all-zero ones, but a graph's inputs are fixed."""

    def prepare_inputs(
        self, input_batch: InputBatch, req_states: CPURequestState
    ) -> dict[str, Any]:
        zeros = torch.zeros(input_batch.num_tokens_after_padding, dtype=torch.int32)
        return {"token_type_ids": zeros} | super().prepare_inputs(input_batch, req_states)  # type: ignore[safe-super]


def _gives_logits_alone(runner: Runner, compiled: Sequence[nn.Module]) -> bool:
    """Whether what the graph returns goes nowhere but to the LM head, token by token."""
    config = runner.vllm_config
    layers = set(config.compilation_config.static_forward_context.values())
    return (
        len(compiled) == 1
        and layers.intersection(runner.model.modules()) - runner.towers()
        <= {*compiled[0].modules()}
        and runner.is_last_pp_rank
        and not runner.is_pooling_model
        and not config.parallel_config.use_ubatching
        and not runner.reads_hidden_states
    )


class Graphs(WorkerHooks):
    def prepare(self) -> None:
        runner = self.runner
        model = runner.model
        runner.takes_token_types = "token_type_ids" in inspect.signature(model.forward).parameters
        if runner.takes_token_types:
            extend(runner.model_state, _WithTokenTypes)  # type: ignore[type-abstract]
        compiled = compiled_modules(model, runner.vllm_config)
        if runner.model_config.enforce_eager or runner.vllm_config.is_mm_encoder_only:
            for module in compiled or [model]:
                extend(module, LoweredForward)
        else:
            limits = runner.max_num_reqs, runner.max_num_tokens
            runner.graphs = GraphRunner(model, compiled, *limits, in_tiles=runner.is_pooling_model)
        self._gives_logits_alone = _gives_logits_alone(runner, compiled)

    def capture(self, prefill_tokens: int) -> None:
        if graphs := self.runner.graphs:
            graphs.capture(self.runner._dummy_run, prefill_tokens)
            self.runner.kv_connector.set_disabled(False)  # A dummy run that raises leaves it off.

    def inputs_ready(self, batch: InputBatch, tables: Sequence[Tensor], slots: Tensor) -> None:
        if (graphs := self.runner.graphs) and self._gives_logits_alone:
            rows, scoring = batch.logits_indices, cast(Any, self.runner.prompt_logprobs_worker)
            spares = len(rows) < batch.num_tokens and not any(
                map(scoring.is_wanted_for, batch.req_ids)
            )
            graphs.wanted_rows = rows if spares else None

    def weights_changed(self, from_checkpoint: bool) -> None:
        self.runner.capture_model()

    def close(self) -> None:
        if self.runner.graphs:
            self.runner.graphs.close()
            self.runner.graphs = None
