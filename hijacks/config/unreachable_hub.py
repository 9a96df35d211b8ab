import contextlib
import os

from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import EngineArgs

hijack = Hijack(
    "unreachable_hub",
    summary="Starts a cached model at once when the hub cannot be reached.",
    reason="vLLM retries each of its requests to the hub for minutes, and then fails.",
    retire_when="vLLM falls back to the cache.",
    dispensable=True,
)
_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"


@hijack.around(f"{_ARGUMENTS}.__post_init__", signature="(self)")
def new_arguments(proceed: Proceed) -> None:
    from hw_plugin.host import hub

    hub.forget_unreachable()
    proceed()


@hijack.around(
    f"{_ARGUMENTS}.create_engine_config",
    signature="(self, usage_context=..., headless=...)",
    outside="gguf_files",
)
@hijack.around(f"{_ARGUMENTS}.create_model_config", signature="(self)", outside="shared")
def create_config(proceed: Proceed, arguments: EngineArgs) -> object:
    from hw_plugin.host import hub

    hub.probe_for(arguments)
    return proceed()


@hijack.around(
    "vllm.transformers_utils.repo_utils:list_repo_files",
    signature="(repo_id, *, revision=..., repo_type=..., token=...)",
)
def list_repo_files(proceed: Proceed, *, repo_id: str, revision: str | None) -> object:
    """Lists the cached files when offline. vLLM finds none, and misreads Mistral checkpoints."""
    from huggingface_hub import is_offline_mode

    from hw_plugin.host import hub

    if is_offline_mode() and not os.path.exists(repo_id):
        with contextlib.suppress(OSError, ValueError):
            return hub.cached_files(repo_id, revision=revision)
    return proceed()
