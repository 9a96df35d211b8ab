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
    # Only the last stage answers, and it would not know what an earlier one had lost.
    if not runner.lora_state.lora_requests or runner.parallel_config.pipeline_parallel_size > 1:
        return wrapped(*args, **kwargs)
    from hw_plugin import lost_adapters

    runner.adapter_errors = lost_adapters.activate(runner, wrapped, *args, **kwargs)


@hijack.wraps(f"{_clients.RUNNER}.pool", signature="(self)")
@hijack.wraps(f"{_clients.RUNNER}.sample_tokens", signature="(self, grammar_output)")
def report(wrapped: Any, runner: Any, args: Any, kwargs: Any) -> Any:
    output = wrapped(*args, **kwargs)
    if not (errors := vars(runner).pop("adapter_errors", None)):
        return output
    from hw_plugin import lost_adapters

    return lost_adapters.with_errors(output, errors)


@hijack.wraps(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)
def update_from_output(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    if not (errors := getattr(_clients.runner_output(*args, **kwargs), "adapter_errors", None)):
        return wrapped(*args, **kwargs)
    from hw_plugin import failed_requests

    return failed_requests.end(scheduler, errors, lambda: wrapped(*args, **kwargs))
