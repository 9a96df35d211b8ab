from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi import FastAPI
    from prometheus_client import CollectorRegistry

hijack = Hijack(
    "engine_metrics",
    summary="Adds the engines' memory, threads, slow paths, replayed steps and utilisation to "
    "`/metrics`.",
    reason="vLLM's metrics come from its scheduler, and a platform can add nothing from a worker.",
    retire_when="vLLM lets a worker report metrics of its own.",
)
hijack.relies_on(f"{_clients.CLIENTS}:AsyncMPClient.call_utility_all_async")

_GAUGES = "hw_plugin.utilities.gauges"
hijack.adds(_clients.CORE, name="gauges")(_clients.delegate(_GAUGES, "of_engine"))
hijack.adds(_clients.WORKER, name="gauges")(_clients.delegate(_GAUGES, "of_worker"))
hijack.adds(_clients.WORKER, name="model_cost")(
    _clients.delegate("hw_plugin.utilities.worker", "get_hfu_info")
)


@hijack.around("vllm.v1.metrics.prometheus:get_prometheus_registry", signature="()")
def get_prometheus_registry(proceed: Proceed) -> CollectorRegistry:
    from hw_plugin.utilities.prometheus import GAUGES

    registry = proceed()
    with contextlib.suppress(ValueError):  # It has been registered already.
        registry.register(GAUGES)
    return registry


@hijack.around(_clients.MIDDLEWARE, signature=_clients.MIDDLEWARE_SIGNATURE)
def init_entrypoints_middleware(proceed: Proceed, *, app: FastAPI) -> None:
    from hw_plugin.utilities.prometheus import RefreshOnScrape

    app.add_middleware(RefreshOnScrape)
    proceed()
