from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members
from hw_plugin.multi_step.planner import Planner
from hw_plugin.utilities import profile

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput

hijack = Hijack(
    "multi_step",
    summary="Decodes several tokens in one step, for up to 50 ms, while no request is waiting.",
    reason="vLLM schedules and prepares every token in Python, which takes up to a fifth of a "
    "small model's step.",
    retire_when="vLLM's scheduler can give a model runner several decode steps at once.",
)
hijack.relies_on(
    *members(_clients.SCHEDULER, "get_request_counts hash_block_size max_model_len"),
    "vllm.v1.request:Request.resumable",
    "vllm.forward_context:override_forward_context",
    "vllm.v1.outputs:LogprobsLists.cu_num_generated_tokens",
)


@hijack.around(_clients.SCHEDULE, signature=_clients.SCHEDULE_SIGNATURE)
def schedule(proceed: Proceed, scheduler: Scheduler) -> object:
    step = proceed()
    if not profile.recording(scheduler):  # A profile has a row for each pass.
        Planner.of(scheduler).scheduled(step)
    return step


@hijack.around(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)
def update_from_output(
    proceed: Proceed,
    scheduler: Scheduler,
    *,
    scheduler_output: SchedulerOutput,
    model_runner_output: ModelRunnerOutput,
) -> object:
    Planner.of(scheduler).completed(scheduler_output, model_runner_output)
    return proceed()
