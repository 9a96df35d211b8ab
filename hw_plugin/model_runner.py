"""vLLM's CPU model runner, with our weights, sampler and graphs."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector

from hw_plugin import Refusal, bad_outputs, default_dtype, support
from hw_plugin.containment import ContainedRunner
from hw_plugin.disagg.polling import PollingKVConnector
from hw_plugin.graph.compiled import compiled_modules
from hw_plugin.graph.eager import lowered
from hw_plugin.graph.runner import GraphRunner
from hw_plugin.layers import dynamic_rope, experts, linear, lora, per_layer_embeddings, tower
from hw_plugin.lmcache import step as lmcache_step
from hw_plugin.lmcache.keys import Keys
from hw_plugin.prompt_logprobs import PiecewisePromptLogprobs
from hw_plugin.quantization import ONLINE
from hw_plugin.sampler import HwSampler, HwStructuredOutputs


def _all_slide(layers: dict[str, KVCacheLayerConfig]) -> bool:
    return all(issubclass(layer.manager_cls, SlidingWindowManager) for layer in layers.values())


class HwModelRunner(ContainedRunner):
    graphs: GraphRunner | None = None
    _lmcache_keys: Keys | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        support.check_loaded(self.model, self.vllm_config, self.supports_mm_inputs)
        self._pack_model()
        experts.prepare_model(self.model)
        lora.prepare_model(self.model)
        dynamic_rope.prepare_model(self.model)
        per_layer_embeddings.prepare_model(self.model)
        if "token_type_ids" in inspect.signature(self.model.forward).parameters:
            self._always_give_token_types()
        if self.supports_mm_inputs:
            tower.run_on_kernels(self.model)
            tower.encode_items_alone(self.model_state)
        self.sampler: HwSampler | None
        if self.sampler is not None:
            self.sampler = HwSampler(self.vllm_config, self.req_states)
            self.structured_outputs_worker = HwStructuredOutputs()
            self.prompt_logprobs_worker: Any = PiecewisePromptLogprobs(
                self.prompt_logprobs_worker, self.attempt
            )
        if self.pooling_runner is not None:
            self.model.pooler.forward = lowered(self.model.pooler.forward)
        compiled = compiled_modules(self.model, self.vllm_config)
        if self.model_config.enforce_eager or self.vllm_config.is_mm_encoder_only:
            for module in compiled or [self.model]:
                module.forward = lowered(module.forward)
        else:
            self.graphs = GraphRunner(self.model, compiled, self.max_num_reqs, self.max_num_tokens)
        self.contain_errors()

    def _pack_model(self) -> None:
        # Even under hw_int4, because the LM head's errors go straight into the logits.
        table_bits = 8 if self.model_config.quantization in ONLINE else None
        linear.pack_model(self.model, table_bits, default_dtype.halves_weights(self.model_config))

    def _always_give_token_types(self) -> None:
        """A graph serves one set of arguments, and vLLM leaves these out where they are all 0."""
        prepare = self.model_state.prepare_inputs

        def prepare_inputs(batch: Any, states: Any) -> dict[str, Any]:
            zeros = torch.zeros(batch.num_tokens_after_padding, dtype=torch.int32)
            return {"token_type_ids": zeros} | prepare(batch, states)

        self.model_state.prepare_inputs = prepare_inputs

    def reload_weights(self, weights_iterator: Any = None, *args: Any, **kwargs: Any) -> None:
        if self.vllm_config.ec_transfer_config:
            raise Refusal(
                "New weights would be served with the old ones' stored encoder outputs. "
                "Restart with the new checkpoint, or drop --ec-transfer-config."
            )
        if self.model_config.is_moe or self.model_config.quantization:
            raise Refusal(
                "Experts and quantized weights cannot be reloaded. Restart with the new checkpoint."
            )
        if self.graphs:
            self.graphs.clear()
        linear.unpack_model(self.model)
        from_checkpoint = False
        try:
            super().reload_weights(weights_iterator, *args, **kwargs)
            from_checkpoint = weights_iterator is None
        finally:
            if self._lmcache_keys:
                self._lmcache_keys.weights_changed(from_checkpoint)
            self._pack_model()
            self.capture_model()

    @torch.inference_mode()
    def warming_up_model(self) -> None:
        """Runs every layer once, so that one we cannot run fails now and not under a request.

        vLLM's own warm-up runs the largest batch, which takes a CPU minutes.
        """
        hidden_states, last = self._dummy_run(1)
        if self.pooling_runner is not None:
            self._dummy_pooler_run(hidden_states)
        elif last is not None:
            self._dummy_sampler_run(last)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        layers = super().get_kv_cache_layer_configs()
        if not (support.uses_lmcache(self.vllm_config) and _all_slide(layers)):
            return layers
        # LMCache stores a prompt from its start, and would take the null block for the KV of the
        # tokens that have left the window. vLLM does this itself if any layer attends in full.
        whole = FullAttentionManager.config()
        return {name: replace(layer, manager_config=whole) for name, layer in layers.items()}

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self.kv_connector: Any
        if isinstance(self.kv_connector, ActiveKVConnector):
            self.kv_connector = PollingKVConnector(self.kv_connector)
        if adapter := lmcache_step.running_adapter():
            engine, slide = adapter.lmcache_engine, _all_slide(super().get_kv_cache_layer_configs())
            self._lmcache_keys = Keys(engine, self.vllm_config, slide)
            engine.token_database._make_key_by_hash = self._lmcache_keys

    def capture_model(self, prefill_tokens: int = 0) -> None:
        if self.graphs:
            self.graphs.capture(self._dummy_run, prefill_tokens)
            self.kv_connector.set_disabled(False)  # A dummy run that raises leaves it off.

    def _dummy_run(self, num_tokens: int, **options: Any) -> Any:
        # vLLM would load made-up adapters, and then unload every adapter, the user's too.
        return super()._dummy_run(num_tokens, **{"num_active_loras": 0} | options)

    def _forward(self, *args: Any, **inputs: Any) -> Any:
        result = super()._forward(*args, **inputs)
        # Some request's KV is wrong, and LMCache is about to store this step's.
        if self.errors.of_this_step or getattr(self.ec_connector, "failed", None):
            lmcache_step.discard_step()
        return result

    def _fail_not_finite(self, request: str) -> None:
        media = self.encoder_cache.mm_features[request] if self.encoder_cache is not None else ()
        self.errors.add(request, bad_outputs.not_finite(media, self.dtype))

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        if output is None or self.sampler is None:
            return output
        for row, error in self.sampler.failures.items():
            # A row in the middle of a prompt is drawn from too, and its token thrown away.
            if error and output.sampled_token_ids[row]:
                self.errors.add(output.req_ids[row], error)
            elif not error:
                self._fail_not_finite(output.req_ids[row])
        scored = {name: found.logprobs for name, found in output.prompt_logprobs_dict.items()}
        for name, scores in (*scored.items(), *output.prompt_token_id_logprobs_dict.items()):
            if scores.isnan().any():
                self._fail_not_finite(name)
        return output

    def pool(self) -> Any:
        output = super().pool()
        results: list[Tensor | None] = (output and output.pooler_output) or []
        given = [result for result in results if result is not None]
        # One check serves a healthy batch.
        if given and not torch.cat([result.flatten() for result in given]).isfinite().all():
            for name, result in zip(output.req_ids, results, strict=True):
                if result is not None and not result.isfinite().all():
                    self._fail_not_finite(name)
        return output

    def shutdown(self) -> None:
        if self.graphs:
            self.graphs.close()
            self.graphs = None
        super().shutdown()
