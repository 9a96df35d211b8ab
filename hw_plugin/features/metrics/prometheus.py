"""Puts the engines' gauges in the API server's /metrics."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

# An engine answers between steps. Past this wait, a scrape gets the figures of the one before.
_PATIENCE_SECONDS = 2

_GAUGES = {
    "weights_bytes": "The size of the weights, as the workers hold them.",
    "kv_cache_limit_bytes": "The size to which the KV cache may grow.",
    "resident_bytes": "The resident memory of the workers.",
    "threads": "The kernels' threads, in all workers.",
    "slow_paths": "The slow paths in use. `hw-plugin doctor` lists them.",
    "arithmetic_utilization": "FLOPs over the machine's peak, in the last minute's steps.",
    "bandwidth_utilization": "Bytes read over the machine's peak, in the last minute's steps.",
}
_COUNTERS = {
    "replayed_steps": "Forward passes that replayed a graph.",
    "eager_steps": "Forward passes that ran operator by operator.",
}


class EngineGauges(Collector):
    def __init__(self) -> None:
        self._engines: list[dict[str, float]] = []
        self._asking: asyncio.Task[None] | None = None

    async def _ask(self, client: Any) -> None:
        self._engines = await client.engine_core.call_utility_all_async("gauges")

    async def refresh(self, client: Any) -> None:
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask(client))
        await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)

    def collect(self) -> Iterator[Metric]:
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in table.items():
                family = kind(f"hw_plugin:{name}", meaning, labels=["engine"])
                for engine in self._engines:
                    if name in engine:
                        family.add_metric([str(engine["engine"])], engine[name])
                yield family


# One for the process, as Prometheus's own registry is.
GAUGES = EngineGauges()


class RefreshOnScrape:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics"):
            client = scope["app"].state.engine_client
            if client and not client.errored:
                await GAUGES.refresh(client)
        await self._app(scope, receive, send)
