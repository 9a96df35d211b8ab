from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "prefill_progress",
    summary="Logs how far a long prompt has got, and the time left.",
    reason="vLLM counts a prompt's tokens once it has ended, so for minutes the log shows no work.",
    retire_when="vLLM logs a prefill's progress.",
    dispensable=True,
)
shared.add_policies(hijack, uses="requests")
