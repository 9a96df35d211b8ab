from __future__ import annotations

import time
from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members
from hw_plugin.multi_step.planner import passes_run
from hw_plugin.utilities import calls
from hw_plugin.utilities.engine import Metrics

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.worker.cpu.model_states.interface import ModelState
    from vllm.v1.worker.gpu_worker import Worker

hijack = Hijack(
    "engine_utilities",
    summary="Adds latency, memory, FLOP utilisation, recapture and unchunked scheduling to every "
    "engine client.",
    reason="vLLM has no way to add a method to its clients or its engine core, and reports no "
    "timing for single steps.",
    retire_when="vLLM lets a plugin register engine utilities and observe each step.",
)


_clients.add_utilities(hijack, calls.ENGINE, "hw_plugin.utilities.engine")
for call in calls.ENGINE:
    if call is not calls.init_metric:  # Workers number their steps, and need no reset.
        on_worker = _clients.delegate("hw_plugin.utilities.worker", call.__name__)
        hijack.adds(_clients.WORKER, name=call.__name__)(on_worker)
# Unchunked scheduling steers the scheduler through these.
hijack.relies_on(
    *members(_clients.SCHEDULER, "max_num_active_reqs current_step"),
    "vllm.v1.request:Request.next_decode_eligible_step",
)


@hijack.around(_clients.SCHEDULE, signature=_clients.SCHEDULE_SIGNATURE)
def schedule(proceed: Proceed, scheduler: Scheduler) -> object:
    return Metrics.of(scheduler).schedule(scheduler, proceed)


@hijack.around(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)
def update_from_output(
    proceed: Proceed,
    scheduler: Scheduler,
    *,
    scheduler_output: SchedulerOutput,
    model_runner_output: ModelRunnerOutput,
) -> object:
    # Counted first, because vLLM trims the tokens that come after a request's end.
    passes = passes_run(scheduler_output, model_runner_output)
    result = proceed()
    Metrics.of(scheduler).log.completed(scheduler_output, passes)
    return result


@hijack.around(f"{_clients.WORKER}.execute_model", signature="(self, scheduler_output)")
def execute_model(proceed: Proceed, worker: Worker, *, scheduler_output: SchedulerOutput) -> object:
    from hw_plugin.utilities.worker import Timer

    if not scheduler_output.total_num_scheduled_tokens:
        return proceed()
    return Timer.of(worker).step(proceed)


@hijack.around(
    "vllm.v1.worker.cpu.model_states.interface:ModelState.execute_mm_encoder",
    signature="(self, scheduled_encoder_inputs)",
)
def execute_mm_encoder(
    proceed: Proceed, state: ModelState, *, scheduled_encoder_inputs: dict[str, list[int]]
) -> None:
    start = time.perf_counter()
    proceed()
    if scheduled_encoder_inputs and (timer := getattr(state, "hw_timer", None)):
        before = getattr(state.encoder_runner, "seconds_in_slices", 0.0)
        timer.encoder += before + time.perf_counter() - start
