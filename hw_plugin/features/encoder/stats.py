"""The store's counters, as vLLM's log line and as Prometheus metrics."""

from collections import Counter
from typing import Any

from vllm.distributed.ec_transfer.ec_connector.metrics import (
    ECConnectorPromMetrics,
    ECConnectorStats,
)

EVENTS = ("encoded", "saved", "loaded", "evicted", "missing", "damaged", "save_failed")


class StoreStats(ECConnectorStats):
    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: ECConnectorStats) -> "StoreStats":
        return StoreStats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, int | float]:
        return dict(self.data)

    def is_empty(self) -> bool:
        return not self.data


class StoreMetrics(ECConnectorPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        counter: Any = self._counter_cls(
            name="vllm:ec_store_items",
            documentation="Multimodal items, by what this instance did with them.",
            labelnames=[*self._labelnames, "event"],
        )
        self._counters = {
            (engine, event): counter.labels(*labels, event)
            for engine, labels in self.per_engine_labelvalues.items()
            for event in EVENTS
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for event, count in transfer_stats_data.items():
            self._counters[engine_idx, event].inc(count)
