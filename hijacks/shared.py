"""The cuts that several hijacks share, and the classes that several cut into."""

from __future__ import annotations

import importlib
import secrets
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hijacks.registry import Hijack, Proceed, SharedCut
from hw_plugin.config.upstream import members
from hw_plugin.engine import events
from hw_plugin.features import draining, long_waits
from hw_plugin.features.utilities import calls, engine_core_clients

if TYPE_CHECKING:
    from argparse import ArgumentParser

    from fastapi import FastAPI
    from vllm.engine.arg_utils import EngineArgs
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core import EngineCore

CORE = "vllm.v1.engine.core:EngineCore"
WORKER = "vllm.v1.worker.gpu_worker:Worker"
RUNNER = "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner"
CLIENTS = "vllm.v1.engine.core_client"
SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
OFFLINE_POOLING = "vllm.entrypoints.pooling.offline:PoolingOfflineMixin"
RUN_POOLING = f"{OFFLINE_POOLING}._run_tiling_engine"
RUN_POOLING_SIGNATURE = "(self, io_processor, request_factory, num_requests, use_tqdm=...)"
TEMPLATE_HELPERS = (
    "vllm.renderers.hf:_detect_content_format",
    "vllm.renderers.hf:_resolve_chat_template_kwargs",
)
ONLINE_RENDERER = "vllm.renderers.online_renderer:OnlineRenderer"
RENDER_CHAT = "vllm.renderers.base:BaseRenderer.render_chat"
RENDER_CHAT_SIGNATURE = (
    "(self, conversations, chat_params, tok_params=..., *, prompt_extras=..., skip_mm_cache=...)"
)
PROCESS_INPUTS = "vllm.v1.engine.input_processor:InputProcessor.process_inputs"
PROCESS_INPUTS_SIGNATURE = (
    "(self, request_id, prompt, params, supported_tasks, arrival_time=..., "
    "lora_request=..., tokenization_kwargs=..., trace_headers=..., priority=..., "
    "data_parallel_rank=..., resumable=..., session_id=..., kv_hints=...)"
)


@SharedCut.around("vllm.config.scheduler:SchedulerConfig.get_scheduler_cls", signature="(self)")
def _policies(proceed: Proceed) -> type:
    from hw_plugin.engine import scheduler

    return scheduler.with_policies(proceed(), _policies.members)


@SharedCut.around(f"{CORE}.post_step", signature="(self, model_executed)")
def _between_steps(proceed: Proceed, core: EngineCore) -> None:
    proceed()
    events.between_steps(core)


@SharedCut.around(
    f"{CORE}.__init__",
    signature="(self, vllm_config, executor_class, collect_stats, executor_fail_callback=..., "
    "include_finished_set=...)",
)
def _started(proceed: Proceed, core: EngineCore) -> None:
    proceed()
    events.started(core)


@SharedCut.around(f"{CORE}.preprocess_add_request", signature="(self, request)")
def _request_added(proceed: Proceed, core: EngineCore, *, request: EngineCoreRequest) -> object:
    events.request_added(core, request)
    return proceed()


@SharedCut.around(
    f"{CORE}.collective_rpc", signature="(self, method, timeout=..., args=..., kwargs=...)"
)
def reloading(proceed: Proceed, core: EngineCore, *, method: object) -> object:
    if method != "reload_weights":
        return proceed()
    return events.reload_weights(core, proceed, "weight_reload" in reloading.members)


# A hijack joins these if its policy takes `started`, `request_added` or `weights_changed`.
ENGINE_EVENTS = _started, _request_added, reloading


@SharedCut.around(f"{CORE}.add_lora", signature="(self, lora_request)")
def adapter_loading(proceed: Proceed, core: EngineCore, *, lora_request: LoRARequest) -> bool:
    from hw_plugin.connectors import adapter_identity, feature

    stores = feature.LMCACHE_CONNECTOR, feature.OFFLOADING_CONNECTOR
    if feature.kv_connector(core.vllm_config) not in stores:
        return proceed()
    with adapter_identity.loading(lora_request):
        return proceed()


@SharedCut.around(
    "vllm.config.vllm:VllmConfig._get_standalone_cpu_model_runner_unsupported_features",
    signature="(self)",
)
def unsupported_features(proceed: Proceed) -> list[str]:
    from hw_plugin.startup import checks

    return checks.still_unsupported(proceed(), unsupported_features.members)


@SharedCut.around(
    "vllm.entrypoints.serve.middleware.register:init_entrypoints_middleware",
    signature="(args, app, supported_tasks)",
)
def middleware(proceed: Proceed, *, app: FastAPI) -> None:
    from hw_plugin.api.middleware import add

    add(app, middleware.members)  # Added first, so it runs after the API key is checked.
    proceed()


# Not EngineArgs.__post_init__, since vLLM loads its plugins only within the first call of that.
@SharedCut.around("vllm.engine.arg_utils:EngineArgs.create_model_config", signature="(self)")
def model_arguments(proceed: Proceed, arguments: EngineArgs) -> object:
    from hw_plugin.formats.gguf import engine_args
    from hw_plugin.models import qwen3_reranker

    if "gguf_files" in model_arguments.members:
        engine_args.use_folders(arguments)
    if "qwen3_reranker" in model_arguments.members:
        qwen3_reranker.configure(arguments)
    return proceed()


# By hijack, the defaults that it gives to flags. None tells a flag left out from one switched off.
_FLAG_DEFAULTS: dict[str, dict[str, object]] = {
    "cached_tokens": {"enable_prompt_tokens_details": True},
    "fresh_seed": {"seed": secrets.randbits(31)},
    "graceful_shutdown": {"shutdown_timeout": draining.DRAIN_SECONDS},
    "keep_alive": {"sse_keep_alive_interval": long_waits.KEEP_ALIVE_SECONDS},
    "parser_defaults": {"enable_auto_tool_choice": None, "reasoning_parser": None},
}


# The server's own flags are added just before these, and before vLLM loads its plugins.
@SharedCut.around("vllm.engine.arg_utils:EngineArgs.add_cli_args", signature="(parser)")
def flag_defaults(proceed: Proceed, *, parser: ArgumentParser) -> object:
    is_server = parser.get_default("enable_prompt_tokens_details") is not None
    result = proceed()
    for name in flag_defaults.members if is_server else ():
        parser.set_defaults(**_FLAG_DEFAULTS[name])
    return result


def add_policies(hijack: Hijack, uses: str = "") -> None:
    """Runs the policies that name `hijack`. `uses` lists what they read in the scheduler."""
    hijack.joins(_policies, _between_steps)
    limits = "max_num_scheduled_tokens max_num_active_reqs"
    hijack.relies_on(*members(SCHEDULER, f"schedule update_from_output {limits} {uses}"))


def delegate(module: str, name: str) -> Callable[..., Any]:
    """Returns a method that calls the function `name` in `module`, imported on first use."""
    return lambda *args, **kwargs: getattr(importlib.import_module(module), name)(*args, **kwargs)


def add_utilities(hijack: Hijack, declared: Sequence[calls.Declaration], module: str) -> None:
    """Adds each declared utility to the engine core and its clients.

    `module` has a function for each, which takes the engine core and then the arguments.
    """
    entry = f"answer_{hijack.name}"
    hijack.adds(CORE, name=entry)(calls.answer)
    hijack.relies_on(f"{CLIENTS}:AsyncMPClient.call_utility_all_async")
    for call in declared:
        body = delegate(module, call.__name__)
        for owner, method in engine_core_clients.methods(call, body, entry).items():
            hijack.adds(CORE if owner == "EngineCore" else f"{CLIENTS}:{owner}")(method)
