"""Targets that hijacks share, and adding a set of utilities to the core and every client."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

from hijacks.registry import Hijack
from hw_plugin.utilities import calls

CORE = "vllm.v1.engine.core:EngineCore"
WORKER = "vllm.v1.worker.gpu_worker:Worker"
RUNNER = "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner"
UNSUPPORTED = "vllm.config.vllm:VllmConfig._get_standalone_cpu_model_runner_unsupported_features"
CLIENTS = "vllm.v1.engine.core_client"
SCHEDULE = "vllm.v1.core.sched.scheduler:Scheduler.schedule"
SCHEDULE_SIGNATURE = "(self, throttle_prefills=...)"
UPDATE = "vllm.v1.core.sched.scheduler:Scheduler.update_from_output"
UPDATE_SIGNATURE = "(self, scheduler_output, model_runner_output)"


def delegate(module: str, name: str) -> Callable[..., Any]:
    """A method whose body is the function of that name, in a module imported on first use."""
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)


def _add(hijack: Hijack, call: calls.Declaration, module: str, entry: str) -> None:
    name = call.__name__

    def on_core(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return delegate(module, name)(self, *calls.checked(call, args, kwargs))

    def in_process(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.engine_core, name)(*args, **kwargs)

    def sync(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.opened(self.call_utility(entry, name, calls.checked(call, args, kwargs)))

    async def on_every_engine(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        replies = await self.call_utility_all_async(entry, name, calls.checked(call, args, kwargs))
        return [calls.opened(reply) for reply in replies]

    hijack.adds(CORE)(calls.method_for(call, on_core))
    hijack.adds(f"{CLIENTS}:InprocClient")(calls.method_for(call, in_process))
    hijack.adds(f"{CLIENTS}:SyncMPClient")(calls.method_for(call, sync))
    hijack.adds(f"{CLIENTS}:AsyncMPClient")(calls.method_for(call, on_every_engine))


def add_utilities(hijack: Hijack, declared: Sequence[calls.Declaration], module: str) -> None:
    """`module` has a function for each, which takes the engine core and then the arguments."""
    entry = f"answer_{hijack.name}"
    hijack.adds(CORE, name=entry)(calls.answer)
    for call in declared:
        _add(hijack, call, module, entry)


def scheduler_output(scheduler_output: Any, model_runner_output: Any = None) -> Any:
    """Picks it out of a wrapped call's arguments, however they were passed."""
    return scheduler_output


def runner_output(scheduler_output: Any, model_runner_output: Any) -> Any:
    return model_runner_output


def end_failed_requests(wrapped: Any, scheduler: Any, args: Any, kwargs: Any) -> Any:
    """Wraps UPDATE. It takes the errors out, so more than one hijack can use it."""
    output = runner_output(*args, **kwargs)
    if not (errors := getattr(output, "step_errors", None)):
        return wrapped(*args, **kwargs)
    from hw_plugin import failed_requests

    output.step_errors = {}
    return failed_requests.end(scheduler, errors, lambda: wrapped(*args, **kwargs))
