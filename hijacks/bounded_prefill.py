from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members
from hw_plugin.serving.prefill_bound import PrefillBound
from hw_plugin.utilities.engine import Metrics

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler

hijack = Hijack(
    "bounded_prefill",
    summary="Keeps the prefill in a step to about a second, while any request is decoding.",
    reason="vLLM limits a step by its tokens. On a CPU, a step of 2,048 can freeze every stream "
    "for half a minute.",
    retire_when="vLLM can limit a step by its time.",
)
hijack.relies_on(
    *members(_clients.SCHEDULER, "max_num_scheduled_tokens running"),
    "vllm.v1.request:Request.is_prefill_chunk",
)


@hijack.around(_clients.SCHEDULE, signature=_clients.SCHEDULE_SIGNATURE)
def schedule(proceed: Proceed, scheduler: Scheduler) -> object:
    return PrefillBound.of(scheduler).schedule(proceed, not Metrics.of(scheduler).unchunked)


@hijack.around(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)
def update_from_output(
    proceed: Proceed, scheduler: Scheduler, *, scheduler_output: SchedulerOutput
) -> object:
    PrefillBound.of(scheduler).completed(scheduler_output)
    return proceed()
