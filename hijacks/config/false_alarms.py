import contextlib
import os
import resource
import weakref
from importlib import metadata

from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import MPClient, VllmConfig, _LazyRegisteredModel

hijack = Hijack(
    "false_alarms",
    summary="Keeps vLLM from warning about Inductor, our optional routes, an ample limit on open "
    "files, a read-only home and a script that ends.",
    reason="vLLM blames the user for a platform that does not compile, warns of any endpoint "
    "plugin that is not switched on, asks for more open files than the hard limit allows, and "
    "prints a traceback for each note to itself that it cannot save. At exit it can take its "
    "engine's end for a crash.",
    retire_when="vLLM's start-up has no warning on a platform that does not compile.",
    dispensable=True,
)

# Each connection takes one. With fewer than this, vLLM's warning stands.
_AMPLE_FILES = 4096


@hijack.around("vllm.config.vllm:VllmConfig.__post_init__", signature="(self)")
def post_init(proceed: Proceed, config: VllmConfig) -> None:
    # Each process checks the configuration again, and takes the platform's mode for the user's.
    compilation = config.compilation_config
    if (mode := compilation.mode) != 0:
        proceed()
        return
    compilation.mode = type(compilation)().mode
    try:
        proceed()
    finally:
        compilation.mode = mode  # vLLM skips the platform for the configuration of a submodel.


@hijack.around("vllm.plugins:load_endpoint_plugins", signature="(supported_tasks=...)")
def load_endpoint_plugins(proceed: Proceed) -> object:
    from vllm import envs

    only_ours = metadata.entry_points(group="vllm.endpoint_plugins").names == {"hw_plugin"}
    return [] if only_ours and envs.VLLM_PLUGINS is None else proceed()


@hijack.around("vllm.utils.system_utils:set_ulimit", signature="(target_soft_limit=...)")
def set_ulimit(proceed: Proceed, *, target_soft_limit: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    proceed(
        target_soft_limit=hard if _AMPLE_FILES <= hard < target_soft_limit else target_soft_limit
    )


_MODEL = "vllm.model_executor.models.registry:_LazyRegisteredModel"
hijack.relies_on(f"{_MODEL}._get_cache_dir")


@hijack.around(f"{_MODEL}._save_modelinfo_to_cache", signature="(self, mi, module_hash)")
def save_model_info(proceed: Proceed, model: _LazyRegisteredModel) -> None:
    with contextlib.suppress(OSError):
        model._get_cache_dir().mkdir(parents=True, exist_ok=True)
    if os.access(model._get_cache_dir(), os.W_OK):
        proceed()


@hijack.around("vllm.usage.usage_lib:UsageMessage._write_to_file", signature="(self, data)")
def save_usage(proceed: Proceed) -> None:
    with contextlib.suppress(OSError):
        proceed()


@hijack.around(
    "vllm.distributed.parallel_state:cleanup_dist_env_and_memory", signature="(shutdown_ray=...)"
)
def clean_up(proceed: Proceed) -> None:
    try:
        proceed()
    except RuntimeError as error:
        # Its last act is to empty an accelerator's caches, which a CPU build of torch refuses.
        if "Cannot access accelerator" not in str(error):
            raise


_CLIENT = "vllm.v1.engine.core_client:MPClient"
hijack.relies_on(f"{_CLIENT}._finalizer")


@hijack.around(f"{_CLIENT}.start_engine_core_monitor", signature="(self)")
def monitor_engine(proceed: Proceed, client: MPClient) -> None:
    # At exit the latest finalizer runs first. That would be the engine's own, and the client
    # would take its end for a crash.
    weakref.finalize(client, client._finalizer)
    proceed()
