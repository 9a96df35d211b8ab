from hijacks import shared
from hijacks.registry import Hijack
from hw_plugin.features.utilities import calls

hijack = Hijack(
    "scheduler_profile",
    summary="Records the scheduler's queues, tokens and KV use in every step, as a CSV file and a "
    "chart.",
    reason="vLLM's metrics are averages over seconds, in which a burst or a preemption is lost.",
    retire_when="vLLM can record its scheduler step by step.",
    dispensable=True,
)
shared.add_policies(hijack)
shared.add_utilities(hijack, calls.PROFILE, "hw_plugin.features.utilities.profile")
