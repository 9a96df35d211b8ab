from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import shared
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

hijack = Hijack(
    "weight_reload",
    summary="Empties the prefix and encoder caches when `reload_weights` is called.",
    reason="vLLM passes that call to the workers and tells the scheduler nothing, so the new "
    "weights would attend to the old ones' KV.",
    retire_when="vLLM's engine resets its caches when its weights change.",
)


hijack.relies_on(f"{shared.CORE}._reset_caches")


@hijack.around(
    f"{shared.CORE}.collective_rpc", signature="(self, method, timeout=..., args=..., kwargs=...)"
)
def collective_rpc(proceed: Proceed, core: EngineCore, *, method: object) -> object:
    if method == "reload_weights":
        # First, so that the weights stay as they are if some blocks cannot be freed. Running
        # requests start again. The API server mirrors the processor cache, which must stay.
        core._reset_caches(reset_connector=False, reset_mm_cache=False)
    return proceed()
