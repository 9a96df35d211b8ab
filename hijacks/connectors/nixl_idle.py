from collections.abc import Callable

import wrapt

from hijacks.registry import Hijack, Proceed
from hijacks.registry.binding import Arguments, Keywords
from hw_plugin.features.nixl import PACKAGE

hijack = Hijack(
    "nixl_idle",
    summary="Lets NIXL's progress thread sleep while it has nothing to do.",
    reason="NIXL's Python API gives that thread a wait of zero, so it spins on a whole core for as "
    "long as the server runs, and our kernels need that core.",
    retire_when="nixl_agent_config takes the progress thread's delay, and vLLM passes it on.",
    requires=["nixl"],
    dispensable=True,
)


# The thread wakes at once for a transfer's events. This is how long it waits without any.
_DELAY_MICROSECONDS = 10_000

hijack.relies_on("nixl:_bindings.nixlAgent")


def _with_delay(make: Callable[..., object], _: None, args: Arguments, kwargs: Keywords) -> object:
    args[1].pthrDelay = _DELAY_MICROSECONDS
    return make(*args, **kwargs)


@hijack.around(
    f"{PACKAGE}.base_worker:NixlBaseConnectorWorker.__init__",
    signature="(self, vllm_config, engine_id, kv_cache_config)",
)
def init_worker(proceed: Proceed) -> None:
    from nixl import _bindings

    # The agent is a native class, whose signature the registry could not check.
    with wrapt.scoped_function_wrapper(_bindings, "nixlAgent", _with_delay):
        proceed()
