from typing import Any

from hijacks import _clients
from hijacks.registry import Hijack

hijack = Hijack(
    "weight_reload",
    summary="Empties the prefix and encoder caches when `reload_weights` is called.",
    reason="vLLM passes that call to the workers and tells the scheduler nothing, so the new "
    "weights would attend to the old ones' KV.",
    retire_when="vLLM's engine resets its caches when its weights change.",
)


@hijack.wraps(
    f"{_clients.CORE}.collective_rpc", signature="(self, method, timeout=..., args=..., kwargs=...)"
)
def collective_rpc(wrapped: Any, core: Any, args: Any, kwargs: Any) -> Any:
    if (args[0] if args else kwargs["method"]) == "reload_weights":
        # First, so that the weights stay as they are if some blocks cannot be freed. Running
        # requests start again. The API server mirrors the processor cache, which must stay.
        core._reset_caches(reset_connector=False, reset_mm_cache=False)
    return wrapped(*args, **kwargs)
