from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "nixl_idle",
    summary="Lets NIXL's progress thread sleep while it has nothing to do.",
    reason="NIXL's Python API gives that thread a wait of zero, so it spins on a whole core for as "
    "long as the server runs, and our kernels need that core.",
    retire_when="nixl_agent_config takes the progress thread's delay, and vLLM passes it on.",
    requires=["nixl"],
)

# The thread wakes at once for a transfer's events. This is how long it waits without any.
_DELAY_MICROSECONDS = 10_000


@hijack.wraps(
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker:NixlBaseConnectorWorker.__init__",
    signature="(self, vllm_config, engine_id, kv_cache_config)",
)
def init_worker(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> None:
    import wrapt
    from nixl import _bindings

    def patient(make_agent: Any, _: None, args: Any, kwargs: Any) -> Any:
        args[1].pthrDelay = _DELAY_MICROSECONDS
        return make_agent(*args, **kwargs)

    # The agent is a native class, whose signature the registry could not check.
    wrapt.transient_function_wrapper(_bindings, "nixlAgent")(patient)(wrapped)(*args, **kwargs)
