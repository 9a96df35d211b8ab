from typing import Any

from hijacks import _clients
from hijacks.registry import Hijack

hijack = Hijack(
    "encoder_only",
    summary="Lets an instance run the multimodal encoder alone, with no KV cache and no language "
    "model.",
    reason="vLLM refuses --mm-encoder-only, and an EC producer that is not a consumer, on its CPU "
    "runner.",
    retire_when="vLLM has a CPU counterpart of MMEncoderModelRunner.",
)


@hijack.wraps(_clients.UNSUPPORTED, signature="(self)")
def unsupported_features(wrapped: Any, config: Any, args: Any, kwargs: Any) -> list[str]:
    return [feature for feature in wrapped() if feature != "multimodal encoder-only instances"]


def _return_at_once(method: str, signature: str, result: Any) -> None:
    @hijack.wraps(f"{_clients.RUNNER}.{method}", signature=signature)
    def skip(wrapped: Any, runner: Any, args: Any, kwargs: Any) -> Any:
        return result() if runner.vllm_config.is_mm_encoder_only else wrapped(*args, **kwargs)


def _no_hidden_states() -> Any:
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


@hijack.wraps(
    f"{_clients.RUNNER}.load_model",
    signature="(self, load_dummy_weights=..., *args, model=..., **kwargs)",
)
def load_model(wrapped: Any, runner: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin.encoder import only

    wrapped(*args, **kwargs)
    if runner.vllm_config.is_mm_encoder_only:
        only.drop_head(runner.model)


@hijack.wraps(
    f"{_clients.RUNNER}.execute_model",
    signature="(self, scheduler_output, intermediate_tensors=..., dummy_run=..., "
    "skip_attn_for_dummy_run=..., is_profile=..., valid_dummy_state_slots=..., "
    "randomize_inputs=...)",
)
def execute_model(wrapped: Any, runner: Any, args: Any, kwargs: Any) -> Any:
    if not runner.vllm_config.is_mm_encoder_only:
        return wrapped(*args, **kwargs)
    from hw_plugin.encoder import only

    return only.execute(runner, args[0] if args else kwargs["scheduler_output"], wrapped)
