from typing import Any

from hijacks import _clients
from hijacks.registry import Hijack

hijack = Hijack(
    "lost_adapters",
    summary="Fails only its own requests when a LoRA adapter can no longer be read.",
    reason="vLLM reads an evicted adapter again in the middle of a step, and the engine dies if "
    "its files have gone.",
    retire_when="vLLM's runner recovers from a failed load of an adapter.",
)


@hijack.wraps(
    f"{_clients.RUNNER}._set_active_loras",
    signature="(self, prompt_lora_mapping, token_lora_mapping, lora_requests, mapping_type=...)",
)
def set_active_loras(wrapped: Any, runner: Any, args: Any, kwargs: Any) -> None:
    if not (runner.lora_state.lora_requests and hasattr(runner, "errors")):
        return wrapped(*args, **kwargs)
    from hw_plugin import lost_adapters

    lost_adapters.activate(runner, wrapped, *args, **kwargs)


hijack.wraps(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)(_clients.end_failed_requests)
