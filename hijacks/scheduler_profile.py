from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed
from hw_plugin.utilities import calls, profile

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler

hijack = Hijack(
    "scheduler_profile",
    summary="Records the scheduler's queues, tokens and KV use in every step, as a CSV file and a "
    "chart.",
    reason="vLLM's metrics are averages over seconds, in which a burst or a preemption is lost.",
    retire_when="vLLM can record its scheduler step by step.",
)


_clients.add_utilities(hijack, calls.PROFILE, profile.__name__)


@hijack.around(_clients.SCHEDULE, signature=_clients.SCHEDULE_SIGNATURE)
def schedule(proceed: Proceed, scheduler: Scheduler) -> object:
    output = proceed()
    if recording := profile.recording(scheduler):
        recording.scheduled(scheduler, output)
    return output


@hijack.around(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)
def update_from_output(
    proceed: Proceed, scheduler: Scheduler, *, scheduler_output: SchedulerOutput
) -> object:
    if recording := profile.recording(scheduler):
        return recording.update(scheduler, scheduler_output, proceed)
    return proceed()
