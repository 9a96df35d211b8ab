"""What an engine reports for /metrics. It runs on the engine core, between steps."""

import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import psutil

from hw_plugin.config import slow_paths
from hw_plugin.config.vllm_types import EngineCore
from hw_plugin.features.utilities import cost
from hw_plugin.features.utilities.steps import StepLog
from hw_plugin.hooks.policy import Policy, policies_of, running_policy

# Utilisation is that of the steps in so many seconds before the question.
WINDOW_SECONDS = 60


def of_worker(worker: Any) -> dict[str, int]:
    """Returns the gauges of an HwWorker, typed as Any since this folder may not import it."""
    from hw_plugin.layers import memory

    weights, cache = memory.held_by(worker)
    graphs = worker.model_runner.graphs
    return {
        "weights_bytes": weights,
        "kv_cache_limit_bytes": cache,
        "resident_bytes": psutil.Process().memory_info().rss,
        "threads": len(worker.layout.threads),
        "slow_paths": len(slow_paths.of_this_process()),
        "replayed_steps": graphs.steps["replayed"] if graphs else 0,
        "eager_steps": graphs.steps["eager"] if graphs else worker.model_runner.steps_run,
    }


class Utilisation(Policy):
    hijacks = ("engine_metrics",)
    _costs: Sequence[cost.ModelCost] = ()
    _was_asked = False

    def of_recent_steps(self, core: EngineCore) -> dict[str, float]:
        if core.vllm_config.is_mm_encoder_only:  # Only a language model's work is counted.
            return {}
        if not self._costs:
            # Measuring the machine's limits would hold requests up, and take a sleeper's memory.
            # It takes a second or two, so the first scrape, which has no older figures, skips it.
            was_asked, self._was_asked = self._was_asked, True
            if not was_asked or self.scheduler.has_requests() or core.is_sleeping():
                return {}
            self._costs = core.collective_rpc("model_cost")
        if any(part["uncounted"] for part in self._costs):
            return {}
        since, log = time.perf_counter() - WINDOW_SECONDS, running_policy(core, StepLog)
        steps = list(takewhile(lambda step: step.end > since, reversed(log.finished)))
        return cost.utilisation([*self._costs], steps[::-1])


def of_engine(core: EngineCore) -> dict[str, float]:
    workers: list[dict[str, int]] = core.collective_rpc("gauges")
    found: dict[str, float] = {name: sum(each[name] for each in workers) for name in workers[0]}
    # The ranks of one engine run the same steps, and mostly take the same slow paths.
    for name in ("slow_paths", "replayed_steps", "eager_steps"):
        found[name] = max(each[name] for each in workers)
    found["engine"] = core.vllm_config.parallel_config.data_parallel_index
    if not policies_of(core):  # The user's own class, which records no steps.
        return found
    return found | running_policy(core, Utilisation).of_recent_steps(core)
