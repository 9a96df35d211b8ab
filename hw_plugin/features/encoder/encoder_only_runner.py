"""The runner of an instance that encodes and publishes, and has no language model."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1 import outputs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner


class ZeroKVGroupGuards(StandaloneCPUModelRunner):
    """Asks for no KV cache, and skips whatever would need one.

    vLLM's own profile_run is then left running the encoder and clearing its cache.
    """

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return {}

    def _dummy_run(self, num_tokens: int, **options: object) -> tuple[Tensor, Tensor]:
        return torch.empty(0), torch.empty(0)

    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        pass

    def _dummy_pooler_run(self, hidden_states: Tensor) -> None:
        pass


class EncoderOnlyRunner(ZeroKVGroupGuards):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # vLLM leaves out what a model marks as its language model, and some do not mark the head.
        for module in self.model.modules():
            if isinstance(module, ParallelLMHead):
                module.weight = nn.Parameter(torch.empty(0), requires_grad=False)

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if not (step := scheduler_output).total_num_scheduled_tokens:
            return super().execute_model(step, *args, **kwargs)
        # Told that there are no tokens, vLLM's step updates its requests and does nothing else.
        empty = dataclasses.replace(step, total_num_scheduled_tokens=0, ec_connector_metadata=None)
        super().execute_model(empty, *args, **kwargs)
        with self.ec_connector.maybe_get_output(step) as report:
            self.model_state.execute_mm_encoder(step.scheduled_encoder_inputs)
        output = outputs.make_empty_encoder_model_runner_output(step)
        return outputs.ModelRunnerOutput.with_ec_conn_output(output, report)
