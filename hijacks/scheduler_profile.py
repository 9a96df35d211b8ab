from typing import Any

from hijacks import _clients
from hijacks.registry import Hijack
from hw_plugin.utilities import calls, profile

hijack = Hijack(
    "scheduler_profile",
    summary="Records the scheduler's queues, tokens and KV use in every step, as a CSV file and a "
    "chart.",
    reason="vLLM's metrics are averages over seconds, in which a burst or a preemption is lost.",
    retire_when="vLLM can record its scheduler step by step.",
)

_clients.add_utilities(hijack, calls.PROFILE, profile.__name__)


@hijack.wraps(_clients.SCHEDULE, signature=_clients.SCHEDULE_SIGNATURE)
def schedule(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    output = wrapped(*args, **kwargs)
    if recording := profile.recording(scheduler):
        recording.scheduled(scheduler, output)
    return output


@hijack.wraps(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)
def update_from_output(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    if recording := profile.recording(scheduler):
        output = _clients.scheduler_output(*args, **kwargs)
        return recording.update(scheduler, output, lambda: wrapped(*args, **kwargs))
    return wrapped(*args, **kwargs)
