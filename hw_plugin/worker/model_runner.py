"""vLLM's CPU model runner, with our weights, sampler and graphs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.cpu.model_states.interface import ModelState

from hw_plugin.config import default_dtype, features
from hw_plugin.config.subclassing import extend
from hw_plugin.connectors.encoder.runner_mixin import ECConnectorMixin
from hw_plugin.connectors.lmcache import load_save
from hw_plugin.connectors.lmcache.feature import LMCACHE
from hw_plugin.connectors.lmcache.keys import TaggedKeys
from hw_plugin.connectors.nixl.polling import PollingKVConnector
from hw_plugin.graph.compiled import compiled_modules
from hw_plugin.graph.eager import LoweredForward
from hw_plugin.graph.runner import GraphRunner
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
from hw_plugin.multi_step.passes import LaterPasses
from hw_plugin.multi_step.planner import plan_of
from hw_plugin.parallel import expert_parallel
from hw_plugin.quantization import feature as quantization
from hw_plugin.serving import bad_outputs
from hw_plugin.serving.containment import ContainedRunner
from hw_plugin.slicing.encoder_runner import SlicedEncoder
from hw_plugin.slicing.pausable import checkpoint
from hw_plugin.speculation.runner_mixin import SpeculationMixin
from hw_plugin.worker import prompt_embeds, reloading, support, unknown_layers
from hw_plugin.worker.prompt_logprobs import PiecewisePromptLogprobs
from hw_plugin.worker.sampler import HwSampler, HwStructuredOutputs

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.worker.cpu.input_batch import InputBatch
    from vllm.v1.worker.cpu.states import CPURequestState


def _all_slide(layers: dict[str, KVCacheLayerConfig]) -> bool:
    return all(issubclass(layer.manager_cls, SlidingWindowManager) for layer in layers.values())


class _WithTokenTypes(ModelState):
    """A graph serves one set of arguments, and vLLM leaves these out where they are all 0."""

    def prepare_inputs(
        self, input_batch: InputBatch, req_states: CPURequestState
    ) -> dict[str, Any]:
        zeros = torch.zeros(input_batch.num_tokens_after_padding, dtype=torch.int32)
        return {"token_type_ids": zeros} | super().prepare_inputs(input_batch, req_states)  # type: ignore[safe-super]


class HwModelRunner(SpeculationMixin, ECConnectorMixin, ContainedRunner):
    graphs: GraphRunner | None = None
    sliced_encoder: SlicedEncoder | None = None
    tower_blocks: TowerBlocks | None = None
    steps_run = 0
    _lmcache_keys: TaggedKeys | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with unknown_layers.refused(self.vllm_config):
            quantization.prepare_to_load(self.model_config, self.load_config)
            super().load_model(*args, **kwargs)
            self.load_draft_network()
        support.check_loaded(self.model, self.vllm_config, self.supports_mm_inputs)
        for model, config in self._networks():
            if config.use_mla:
                from hw_plugin.layers import latent_attention

                latent_attention.prepare_model(model, default_dtype.halves_weights(config))
        self._pack_model()
        for model, _ in self._networks():
            experts.prepare_model(model, expert_parallel.experts)
            dynamic_rope.prepare_model(model)
            corrections.prepare_model(model)
        lora.prepare_model(self.model)
        if "token_type_ids" in inspect.signature(self.model.forward).parameters:
            extend(self.model_state, _WithTokenTypes)  # type: ignore[type-abstract]
        if self.model_config.enable_prompt_embeds and self.is_first_pp_rank:
            prompt_embeds.enable(self)
        if self.supports_mm_inputs and self.is_first_pp_rank:
            tower.prepare_model(self.model, self.model_state.encoder_runner)
            towers, replays = self._towers(), not self.model_config.enforce_eager
            self.tower_blocks = TowerBlocks(self.model, towers, replays, checkpoint)
            if not self.is_pooling_model:
                self.sliced_encoder = extend(self.model_state.encoder_runner, SlicedEncoder)
                self.sliced_encoder.pause_before_products(towers)
        self.sampler: HwSampler | None
        if self.sampler is not None:
            self.sampler = HwSampler(self.vllm_config, self.req_states)
            self.structured_outputs_worker: Any = HwStructuredOutputs()
            self.prompt_logprobs_worker: Any = PiecewisePromptLogprobs(
                self.prompt_logprobs_worker, self.attempt
            )
        if self.pooling_runner is not None:
            pooling.prepare_model(self.model)
        compiled = compiled_modules(self.model, self.vllm_config)
        if self.model_config.enforce_eager or self.vllm_config.is_mm_encoder_only:
            for module in compiled or [self.model]:
                extend(module, LoweredForward)
        else:
            limits = self.max_num_reqs, self.max_num_tokens
            self.graphs = GraphRunner(self.model, compiled, *limits, in_tiles=self.is_pooling_model)
        if self.draft_network:
            self.draft_network.prepare_graphs()
        self._later_passes = LaterPasses(self)
        self.contain_errors()
        has_connector = self.vllm_config.ec_transfer_config is not None
        self.contain_ec_connector(has_connector and features.hijack_works("ec_connector"))

    def _networks(self) -> list[tuple[nn.Module, ModelConfig]]:
        """The model, and any that drafts for it. A head shares its weights, so they are one."""
        if not (draft := self.draft_network):
            return [(self.model, self.model_config)]
        if draft.is_head:
            return [(nn.ModuleList([self.model, draft.model]), self.model_config)]
        return [(self.model, self.model_config), (draft.model, draft.model_config)]

    def models(self) -> list[nn.Module]:
        return [model for model, _ in self._networks()]

    def _prefill_only(self) -> set[nn.Module]:
        return set(self.model.modules()) if self.is_pooling_model else self._towers()

    def _towers(self) -> set[nn.Module]:
        """Every module in them."""
        towers = self.model._tower_model_names if self.supports_mm_inputs else ()
        roots = (module for name, module in self.model.named_modules() if name in towers)
        return {module for root in roots for module in root.modules()}

    def _pack_model(self) -> None:
        for model, config in self._networks():
            linear.pack_model(model, default_dtype.halves_weights(config), self._prefill_only())
        recurrent.prepare_model(self.model)
        if self.pooling_runner is not None:
            pooling.pack_heads(self.model)

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        reloading.check(self.vllm_config)
        self.reset_encoder_cache()
        given = weights_iterator, weights_path, is_checkpoint_format
        reloading.reload(self.model, self.vllm_config, *given)
        self.reset_mm_cache()
        drafts = self.draft_network and self.draft_network.graphs  # A head shares some weights.
        for graphs in (self.graphs, self.tower_blocks, drafts):
            if graphs:
                graphs.clear()
        if self._lmcache_keys:
            self._lmcache_keys.weights_changed(from_checkpoint=weights_iterator is None)
        self._pack_model()
        self.capture_model()

    @torch.inference_mode()
    def warming_up_model(self) -> None:
        """Runs every layer once, so that one we cannot run fails now and not under a request.

        vLLM's own warm-up runs the largest batch, which takes a CPU minutes.
        """
        with unknown_layers.refused(self.vllm_config):
            hidden_states, last = self._dummy_run(1)
        if self.pooling_runner is not None:
            self._dummy_pooler_run(hidden_states)
        elif last is not None:
            self._dummy_sampler_run(last)
        if self.draft_network:
            with unknown_layers.refused(self.vllm_config):
                self.draft_network.dummy_run(1)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        layers = super().get_kv_cache_layer_configs()
        if not (LMCACHE.in_use(self.vllm_config) and _all_slide(layers)):
            return layers
        # LMCache stores a prompt from its start, and would take the null block for the KV of the
        # tokens that have left the window. vLLM does this itself if any layer attends in full.
        whole = FullAttentionManager.config()
        return {name: replace(layer, manager_config=whole) for name, layer in layers.items()}

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if isinstance(self.kv_connector, ActiveKVConnector):
            extend(self.kv_connector, PollingKVConnector).start_polling()
        if adapter := load_save.running_adapter():
            self._lmcache_keys = extend(adapter.lmcache_engine.token_database, TaggedKeys)
            self._lmcache_keys.start_tagging(self.vllm_config)

    def capture_model(self, prefill_tokens: int = 0) -> None:
        if self.graphs:
            self.graphs.capture(self._dummy_run, prefill_tokens)
            self.kv_connector.set_disabled(False)  # A dummy run that raises leaves it off.
        if self.draft_network and self.draft_network.graphs:
            self.draft_network.graphs.capture(self.draft_network.dummy_run)

    def _dummy_run(self, num_tokens: int, **options: Any) -> Any:
        # vLLM would load made-up adapters, and then unload every adapter, the user's too.
        options.setdefault("num_active_loras", 0)
        return super()._dummy_run(num_tokens, **options)

    def run_model(self, forward: Callable[[], Any]) -> Any:
        self.steps_run += 1
        result = super().run_model(lambda: self.without_auxiliary_states(forward()))
        # Some request's KV is wrong, and LMCache is about to store this step's.
        if self.errors.of_this_step or self.encoder_failures:
            load_save.discard_step()
        return result

    def _fail_not_finite(self, request: str) -> None:
        media = self.encoder_cache.mm_features[request] if self.encoder_cache is not None else ()
        self.errors.add(
            request, bad_outputs.not_finite(media, default_dtype.dtype_of(self.model_config))
        )

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self._later_passes.plan = plan_of(scheduler_output)
        return super().execute_model(scheduler_output, *args, **kwargs)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        if not self._later_passes.plan:
            return self._sample_and_check(grammar_output)
        output = self._later_passes.run(
            lambda: self._sample_and_check(grammar_output),
            lambda: not (self.errors.of_this_step or self.has_retried),
        )
        if timer := getattr(self.model_state, "hw_timer", None):
            timer.divide_last_step(len(output.sampled_token_ids[0]))
        return output

    def _sample_and_check(self, grammar_output: GrammarOutput | None) -> Any:
        output = super().sample_tokens(grammar_output)
        if output is None or self.sampler is None:
            return output
        for row, error in self.sampler.failures.items():
            # A row in the middle of a prompt is drawn from too, and its token thrown away.
            if error and output.sampled_token_ids[row]:
                self.errors.add(output.req_ids[row], error)
            elif not error:
                self._fail_not_finite(output.req_ids[row])
        scored = {
            name: found.logprobs for name, found in output.prompt_logprobs_dict.items() if found
        }
        for name, scores in (*scored.items(), *output.prompt_token_id_logprobs_dict.items()):
            if scores.isnan().any():
                self._fail_not_finite(name)
        return output

    def pool(self) -> Any:
        output = super().pool()
        results: list[Tensor | None] = (output and output.pooler_output) or []
        given = [result for result in results if result is not None]
        # One check serves a healthy batch.
        if (
            output
            and given
            and not torch.cat([result.flatten() for result in given]).isfinite().all()
        ):
            for name, result in zip(output.req_ids, results, strict=True):
                if result is not None and not result.isfinite().all():
                    self._fail_not_finite(name)
        return output

    def _drop_slices(self) -> None:
        if self.sliced_encoder:
            self.sliced_encoder.keep_only()

    def reset_encoder_cache(self) -> None:
        self._drop_slices()
        super().reset_encoder_cache()

    def shutdown(self) -> None:
        self._drop_slices()
        if self.tower_blocks:
            self.tower_blocks.close()
        self.sliced_encoder = self.tower_blocks = None
        if self.graphs:
            self.graphs.close()
            self.graphs = None
        self.drafter = self.draft_network = None
        vars(self).pop("_later_passes", None)  # It holds the last step's layers.
        super().shutdown()
