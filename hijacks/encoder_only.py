from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

hijack = Hijack(
    "encoder_only",
    summary="Lets an instance run the multimodal encoder alone, with no KV cache and no language "
    "model.",
    reason="vLLM refuses --mm-encoder-only, and an EC producer that is not a consumer, on its CPU "
    "runner.",
    retire_when="vLLM has a CPU counterpart of MMEncoderModelRunner.",
)


@hijack.around(_clients.UNSUPPORTED, signature="(self)")
def unsupported_features(proceed: Proceed) -> list[str]:
    return [feature for feature in proceed() if feature != "multimodal encoder-only instances"]


def _return_at_once(method: str, signature: str, result: Callable[[], object]) -> None:
    @hijack.around(f"{_clients.RUNNER}.{method}", signature=signature)
    def skip(proceed: Proceed, runner: StandaloneCPUModelRunner) -> object:
        return result() if runner.vllm_config.is_mm_encoder_only else proceed()


def _no_hidden_states() -> object:
    import torch

    return torch.empty(0), torch.empty(0)


# With these gone, vLLM's own profile_run is left running the encoder and clearing its cache.
_return_at_once("get_kv_cache_layer_configs", "(self)", dict)
_return_at_once("_dummy_sampler_run", "(self, hidden_states)", lambda: None)
_return_at_once("_dummy_pooler_run", "(self, hidden_states)", lambda: None)
_return_at_once(
    "_dummy_run",
    "(self, num_tokens, *, skip_attn=..., uniform_decode=..., is_profile=..., "
    "randomize_inputs=..., num_active_loras=...)",
    _no_hidden_states,
)


@hijack.around(
    f"{_clients.RUNNER}.load_model",
    signature="(self, load_dummy_weights=..., *args, model=..., **kwargs)",
)
def load_model(proceed: Proceed, runner: StandaloneCPUModelRunner) -> None:
    from hw_plugin.connectors.encoder import encoder_only

    proceed()
    if runner.vllm_config.is_mm_encoder_only:
        encoder_only.drop_head(runner.model)


@hijack.around(
    f"{_clients.RUNNER}.execute_model",
    signature="(self, scheduler_output, intermediate_tensors=..., dummy_run=..., "
    "skip_attn_for_dummy_run=..., is_profile=..., valid_dummy_state_slots=..., "
    "randomize_inputs=...)",
)
def execute_model(
    proceed: Proceed, runner: StandaloneCPUModelRunner, *, scheduler_output: SchedulerOutput
) -> object:
    if not runner.vllm_config.is_mm_encoder_only:
        return proceed()
    from hw_plugin.connectors.encoder import encoder_only

    return encoder_only.execute(
        runner, scheduler_output, lambda step: proceed(scheduler_output=step)
    )
