from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest

    from hw_plugin.serving.containment import ContainedRunner

hijack = Hijack(
    "lost_adapters",
    summary="Fails only its own requests when a LoRA adapter can no longer be read.",
    reason="vLLM reads an evicted adapter again in the middle of a step, and the engine dies if "
    "its files have gone.",
    retire_when="vLLM's runner recovers from a failed load of an adapter.",
)


_clients.end_failed_requests(hijack)


@hijack.around(
    f"{_clients.RUNNER}._set_active_loras",
    signature="(self, prompt_lora_mapping, token_lora_mapping, lora_requests, mapping_type=...)",
)
def set_active_loras(
    proceed: Proceed,
    runner: ContainedRunner,
    *,
    prompt_lora_mapping: tuple[int, ...],
    token_lora_mapping: tuple[int, ...],
    lora_requests: set[LoRARequest],
) -> None:
    if not runner.lora_state.lora_requests:  # A dummy run.
        return proceed()
    from hw_plugin.serving import lost_adapters

    def activate(
        logit_ids: tuple[int, ...], token_ids: tuple[int, ...], adapters: set[LoRARequest]
    ) -> None:
        proceed(prompt_lora_mapping=logit_ids, token_lora_mapping=token_ids, lora_requests=adapters)

    lost_adapters.activate(runner, activate, prompt_lora_mapping, token_lora_mapping, lora_requests)
