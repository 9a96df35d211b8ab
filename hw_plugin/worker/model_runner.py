"""vLLM's CPU model runner, with our weights, sampler and graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hw_plugin.config.model import dtype_of
from hw_plugin.connectors import identity
from hw_plugin.connectors.encoder.ec_connector_mixin import ECConnectorMixin
from hw_plugin.connectors.encoder.encoder_only_runner import EncoderOnlyRunner
from hw_plugin.connectors.lmcache import load_save
from hw_plugin.connectors.lmcache.worker import WeightsTag, keeping_whole_prompts
from hw_plugin.connectors.nixl.polling import TransferPolling
from hw_plugin.connectors.prompt_cache.worker import PromptCacheWorker
from hw_plugin.features.containment import bad_outputs
from hw_plugin.features.containment.runner_mixin import ContainedRunner
from hw_plugin.features.multi_step.passes import LaterPasses
from hw_plugin.features.prompt_embeds import PromptEmbeds
from hw_plugin.features.sleep import SleepingWeights
from hw_plugin.features.slicing.encoder_runner import SlicedEncoding
from hw_plugin.features.speculation.runner_mixin import SpeculationMixin
from hw_plugin.layers.feature import check_loaded
from hw_plugin.parallel.overlap import Overlap
from hw_plugin.step.lifecycle import StepReport, WorkerFeature
from hw_plugin.utilities.step_times import StepTimes
from hw_plugin.weights import loader
from hw_plugin.worker import dropped_layers, reloading, token_mixing, unknown_layers
from hw_plugin.worker.preparation import Graphs, PackedLayers, Towers
from hw_plugin.worker.prompt_logprobs import PiecewisePromptLogprobs
from hw_plugin.worker.sampler import HwSampler, HwStructuredOutputs

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheLayerConfig
    from vllm.v1.worker.cpu.input_batch import InputBatch

# They are made in this order, and every event but `wake` and `close` goes to them in it.
FEATURES: tuple[type[WorkerFeature], ...] = (
    PackedLayers,
    PromptEmbeds,
    Towers,
    SlicedEncoding,
    Graphs,  # It records what those above have made of the model.
    LaterPasses,
    Overlap,  # Each half replays a graph.
    StepTimes,
    TransferPolling,
    WeightsTag,
    PromptCacheWorker,
    SleepingWeights,  # The others must have stopped reading the weights.
)


class HwModelRunner(SpeculationMixin, ECConnectorMixin, ContainedRunner):
    sampler: HwSampler | None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with unknown_layers.refused(self.vllm_config), identity.loading(self):
            loader.prepare(self.model_config, self.load_config)
            super().load_model(*args, **kwargs)
            self.load_draft_network()
        check_loaded(self.model, self.vllm_config, self.supports_mm_inputs)
        self.features = [kind(self) for kind in FEATURES if kind.applies(self)]
        if self.draft_network:
            self.draft_network.prepare_graphs()
        if self.sampler is not None:
            self.sampler = HwSampler(self.vllm_config, self.req_states)
            self.structured_outputs_worker: Any = HwStructuredOutputs()
            self.prompt_logprobs_worker: Any = PiecewisePromptLogprobs(
                self.prompt_logprobs_worker, self.attempt
            )
        self.contain_errors()
        self.contain_ec_connector()

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        reloading.check(self.vllm_config)
        with self.awake():
            given = weights_iterator, weights_path, is_checkpoint_format
            with identity.reloading(self, weights_path, from_checkpoint=weights_iterator is None):
                reloading.reload(self.model, self.vllm_config, *given)
            for feature in self.features:
                feature.weights_changed(from_checkpoint=weights_iterator is None)

    @torch.inference_mode()
    def warming_up_model(self) -> None:
        """Runs every layer once, so that one we cannot run fails now and not under a request.

        vLLM's own warm-up runs the largest batch, which takes a CPU minutes.
        """
        with unknown_layers.refused(self.vllm_config):
            if self.model_config.using_transformers_backend():
                dropped_layers.check(self.model, self.model_config)
                token_mixing.check(self)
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
        return keeping_whole_prompts(layers) if self.feature(WeightsTag) else layers

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        for feature in self.features:
            feature.cache_ready()

    def capture_model(self, prefill_tokens: int = 0) -> None:
        if self.graphs:
            self.graphs.capture(self._dummy_run, prefill_tokens)
            self.kv_connector.set_disabled(False)  # A dummy run that raises leaves it off.
        if self.draft_network and self.draft_network.graphs:
            self.draft_network.graphs.capture(self.draft_network.dummy_run)

    def _dummy_run(self, num_tokens: int, **options: Any) -> Any:
        # vLLM would load made-up adapters, and then unload every adapter, the user's too.
        options.setdefault("num_active_loras", 0)
        self.report = StepReport()  # Its time is no step's.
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
        self.errors.add(request, bad_outputs.not_finite(media, dtype_of(self.model_config)))

    def begin_step(self, step: SchedulerOutput) -> None:
        self.report = StepReport()
        for feature in self.features:
            feature.before_step(step)

    def prepare_attn(self, input_batch: InputBatch) -> Any:
        tables, slots = super().prepare_attn(input_batch)
        for feature in self.features:
            feature.inputs_ready(input_batch, tables, slots)
        return tables, slots

    def end_step(self, output: Any) -> Any:
        for feature in self.features:
            feature.after_step()
        return self.errors.attach(output)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        sample, later = partial(self._sample_and_check, grammar_output), self.feature(LaterPasses)
        return later.run(sample) if later and later.plan else sample()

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

    def reset_encoder_cache(self) -> None:
        if slices := self.feature(SlicedEncoding):
            slices.encoder.keep_only()
        super().reset_encoder_cache()

    def shutdown(self) -> None:
        for feature in reversed(self.features):
            feature.close()
        self.features, self.drafter, self.draft_network = (), None, None
        super().shutdown()


class HwEncoderOnlyRunner(HwModelRunner, EncoderOnlyRunner):
    pass
