import time
from typing import Any

from hijacks import _clients
from hijacks.registry import Hijack
from hw_plugin.utilities import calls
from hw_plugin.utilities.engine import Metrics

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


@hijack.wraps(_clients.SCHEDULE, signature=_clients.SCHEDULE_SIGNATURE)
def schedule(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    return Metrics.of(scheduler).schedule(scheduler, lambda: wrapped(*args, **kwargs))


@hijack.wraps(_clients.UPDATE, signature=_clients.UPDATE_SIGNATURE)
def update_from_output(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    Metrics.of(scheduler).log.completed(_clients.scheduler_output(*args, **kwargs))
    return result


@hijack.wraps(f"{_clients.WORKER}.execute_model", signature="(self, scheduler_output)")
def execute_model(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> Any:
    from hw_plugin.utilities.worker import Timer

    if not _clients.scheduler_output(*args, **kwargs).total_num_scheduled_tokens:
        return wrapped(*args, **kwargs)
    return Timer.of(worker).step(lambda: wrapped(*args, **kwargs))


@hijack.wraps(
    "vllm.v1.worker.cpu.model_states.interface:ModelState.execute_mm_encoder",
    signature="(self, scheduled_encoder_inputs)",
)
def execute_mm_encoder(wrapped: Any, state: Any, args: Any, kwargs: Any) -> None:
    start = time.perf_counter()
    wrapped(*args, **kwargs)
    if any((*args, *kwargs.values())) and hasattr(state, "hw_timer"):
        state.hw_timer.encoder += time.perf_counter() - start
