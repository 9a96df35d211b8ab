"""Targets that hijacks share, and adding a set of utilities to the core and every client."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hijacks.registry import Hijack, Proceed
from hw_plugin.utilities import calls

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.engine.core_client import AsyncMPClient, InprocClient, SyncMPClient
    from vllm.v1.outputs import ModelRunnerOutput

CORE = "vllm.v1.engine.core:EngineCore"
WORKER = "vllm.v1.worker.gpu_worker:Worker"
RUNNER = "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner"
UNSUPPORTED = "vllm.config.vllm:VllmConfig._get_standalone_cpu_model_runner_unsupported_features"
CLIENTS = "vllm.v1.engine.core_client"
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
SCHEDULE = f"{SCHEDULER}.schedule"
SCHEDULE_SIGNATURE = "(self, throttle_prefills=...)"
UPDATE = f"{SCHEDULER}.update_from_output"
UPDATE_SIGNATURE = "(self, scheduler_output, model_runner_output)"
MIDDLEWARE = "vllm.entrypoints.serve.middleware.register:init_entrypoints_middleware"
MIDDLEWARE_SIGNATURE = "(args, app, supported_tasks)"
PROCESS_INPUTS = "vllm.v1.engine.input_processor:InputProcessor.process_inputs"
PROCESS_INPUTS_SIGNATURE = (
    "(self, request_id, prompt, params, supported_tasks, arrival_time=..., "
    "lora_request=..., tokenization_kwargs=..., trace_headers=..., priority=..., "
    "data_parallel_rank=..., resumable=..., session_id=..., kv_hints=...)"
)
DTYPE = "vllm.config.model:_get_and_verify_dtype"
DTYPE_SIGNATURE = "(model_id, config, dtype, *, is_pooling_model, revision=..., config_format=...)"


def delegate(module: str, name: str) -> Callable[..., Any]:
    """A method whose body is the function of that name, in a module imported on first use."""
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)


def _add(hijack: Hijack, call: calls.Declaration, module: str, entry: str) -> None:
    name = call.__name__

    def on_core(self: EngineCore, /, *args: object, **kwargs: object) -> object:
        return delegate(module, name)(self, *calls.checked(call, args, kwargs))

    def in_process(self: InprocClient, /, *args: object, **kwargs: object) -> object:
        return getattr(self.engine_core, name)(*args, **kwargs)

    def sync(self: SyncMPClient, /, *args: object, **kwargs: object) -> object:
        return calls.opened(self.call_utility(entry, name, calls.checked(call, args, kwargs)))

    async def on_every_engine(self: AsyncMPClient, /, *args: object, **kwargs: object) -> object:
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
    hijack.relies_on(f"{CLIENTS}:AsyncMPClient.call_utility_all_async")
    for call in declared:
        _add(hijack, call, module, entry)


def _end_failed_requests(
    proceed: Proceed, scheduler: Scheduler, *, model_runner_output: ModelRunnerOutput
) -> object:
    if not (errors := getattr(model_runner_output, "step_errors", None)):
        return proceed()
    from hw_plugin.serving import failed_requests

    # They are taken out, because more than one hijack may have this wrapper.
    taken = errors.copy()
    errors.clear()
    return failed_requests.end(scheduler, taken, proceed)


def end_failed_requests(hijack: Hijack) -> None:
    """Has the scheduler end the requests that a worker's output reports as failed."""
    hijack.around(UPDATE, signature=UPDATE_SIGNATURE)(_end_failed_requests)
    hijack.relies_on(f"{SCHEDULER}._preempt_request")


def stored_dtype(
    model: str, config: PretrainedConfig, revision: str | None, config_format: str
) -> torch.dtype:
    from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

    return ModelArchConfigConvertorBase.get_torch_dtype(config, model, revision, config_format)
