from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from hijacks import shared
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

hijack = Hijack(
    "engine_metrics",
    summary="Adds the engines' memory, threads, slow paths, replayed steps and utilisation to "
    "`/metrics`.",
    reason="vLLM's metrics come from its scheduler, and a platform can add nothing from a worker.",
    retire_when="vLLM lets a worker report metrics of its own.",
    dispensable=True,
)
shared.add_policies(hijack)
hijack.joins(shared.middleware)
hijack.relies_on(f"{shared.CLIENTS}:AsyncMPClient.call_utility_all_async")

_GAUGES = "hw_plugin.features.metrics.gauges"
hijack.adds(shared.CORE, name="gauges")(shared.delegate(_GAUGES, "of_engine"))
hijack.adds(shared.WORKER, name="gauges")(shared.delegate(_GAUGES, "of_worker"))
hijack.adds(shared.WORKER, name="model_cost")(
    shared.delegate("hw_plugin.features.utilities.worker", "get_hfu_info")
)


@hijack.around("vllm.v1.metrics.prometheus:get_prometheus_registry", signature="()")
def get_prometheus_registry(proceed: Proceed) -> CollectorRegistry:
    from hw_plugin.features.metrics.prometheus import GAUGES

    registry = proceed()
    with contextlib.suppress(ValueError):  # It has been registered already.
        registry.register(GAUGES)
    return registry
