from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import shared
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.core import EngineCore

hijack = Hijack(
    "prompt_cache",
    summary="Keys the prompt cache by the workers' weights and by an adapter's files, and keeps a "
    "failed step's KV out of it.",
    reason="vLLM's offloading knows a model and an adapter by their names, and stores whatever a "
    "step has left.",
    retire_when="vLLM keys offloaded blocks by content, and stores only those of a step that ended "
    "well.",
    dispensable=True,
)
shared.add_policies(hijack, "get_kv_connector")


def _is_on(core: EngineCore) -> bool:
    from hw_plugin.connectors.prompt_cache.feature import PROMPT_CACHE

    return bool(PROMPT_CACHE.in_use(core.vllm_config))


def _learn_identities(core: EngineCore) -> None:
    from hw_plugin.connectors.prompt_cache import policy

    if _is_on(core):
        policy.learn_identities(core)


@hijack.around(
    f"{shared.CORE}.__init__",
    signature="(self, vllm_config, executor_class, collect_stats, executor_fail_callback=..., "
    "include_finished_set=...)",
)
def start(proceed: Proceed, core: EngineCore) -> None:
    proceed()
    _learn_identities(core)


@hijack.around(
    f"{shared.CORE}.collective_rpc",
    signature="(self, method, timeout=..., args=..., kwargs=...)",
    outside="weight_reload",
)
def collective_rpc(proceed: Proceed, core: EngineCore, *, method: object) -> object:
    result = proceed()
    if method == "reload_weights":
        _learn_identities(core)
    return result


@hijack.around(f"{shared.CORE}.preprocess_add_request", signature="(self, request)")
def preprocess(proceed: Proceed, core: EngineCore, *, request: EngineCoreRequest) -> object:
    from hw_plugin.connectors.prompt_cache import policy

    if _is_on(core):
        policy.salt_with_adapter(request)
    return proceed()


@hijack.around(
    f"{shared.CORE}.add_lora", signature="(self, lora_request)", outside="lmcache_connector"
)
def add_lora(proceed: Proceed, core: EngineCore, *, lora_request: LoRARequest) -> bool:
    from hw_plugin.connectors import adapter_identity

    if not _is_on(core):
        return proceed()
    with adapter_identity.loading(lora_request):
        return proceed()
