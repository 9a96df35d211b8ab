"""vLLM's CPU model runner, with our weights, sampler and graphs."""

import inspect
from typing import Any

import torch
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from hw_plugin import Refusal, support
from hw_plugin.disagg.polling import PollingKVConnector
from hw_plugin.graph.runner import GraphRunner
from hw_plugin.layers import experts, linear, lora, tower
from hw_plugin.quantization import ONLINE
from hw_plugin.sampler import HwSampler, HwStructuredOutputs


class HwModelRunner(StandaloneCPUModelRunner):
    graphs: GraphRunner | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        support.check_loaded(self.model, self.vllm_config, self.supports_mm_inputs)
        # Even under hw_int4, because the LM head's errors go straight into the logits.
        linear.pack_model(self.model, 8 if self.model_config.quantization in ONLINE else None)
        experts.prepare_model(self.model)
        lora.prepare_model(self.model)
        if "token_type_ids" in inspect.signature(self.model.forward).parameters:
            self._always_give_token_types()
        if self.supports_mm_inputs:
            tower.run_on_kernels(self.model)
        self.sampler: HwSampler | None
        if self.sampler is not None:
            self.sampler = HwSampler(self.vllm_config, self.req_states)
            self.structured_outputs_worker = HwStructuredOutputs()
        if not (self.model_config.enforce_eager or self.vllm_config.is_mm_encoder_only):
            self.graphs = GraphRunner(self.model, self.max_num_reqs, self.max_num_tokens)

    def _always_give_token_types(self) -> None:
        """A graph serves one set of arguments, and vLLM leaves these out where they are all 0."""
        prepare = self.model_state.prepare_inputs

        def prepare_inputs(batch: Any, states: Any) -> dict[str, Any]:
            zeros = torch.zeros(batch.num_tokens_after_padding, dtype=torch.int32)
            return {"token_type_ids": zeros} | prepare(batch, states)

        self.model_state.prepare_inputs = prepare_inputs

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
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
        try:
            super().reload_weights(*args, **kwargs)
        finally:
            linear.pack_model(self.model)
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

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self.kv_connector: Any
        if isinstance(self.kv_connector, ActiveKVConnector):
            self.kv_connector = PollingKVConnector(self.kv_connector)

    def capture_model(self, prefill_tokens: int = 0) -> None:
        if self.graphs:
            self.graphs.capture(self._dummy_run, prefill_tokens)
            # A dummy run that raises leaves the connector off, and made-up adapters under real ids.
            self.kv_connector.set_disabled(False)
            self.maybe_remove_all_loras(self.lora_config)

    def shutdown(self) -> None:
        if self.graphs:
            self.graphs.close()
            self.graphs = None
        super().shutdown()
