from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "lost_adapters",
    summary="Fails only its own requests when a LoRA adapter can no longer be read.",
    reason="vLLM reads an evicted adapter again in the middle of a step, and the engine dies if "
    "its files have gone.",
    retire_when="vLLM's runner recovers from a failed load of an adapter.",
    dispensable=True,
)
shared.add_policies(hijack, uses="_preempt_request")
# The runner takes its part only while this hijack is on.
hijack.relies_on(f"{shared.RUNNER}._set_active_loras")
