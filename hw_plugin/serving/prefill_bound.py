"""Limits the prefill in a step by time, while any request is decoding.

A decoding request gets one token from each step, so a long prompt in that step freezes its stream.
vLLM limits a step by tokens, and no one number suits every model and processor. So the limit is set
anew for each step, from the rate of the last step that had a prefill. A decoding request has had
its own prefill, so there always is one.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hw_plugin.config import settings

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler


class PrefillBound:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, config = scheduler, scheduler.vllm_config
        # Each rank has its own scheduler there, and their clocks would give different steps.
        own_clocks = config.parallel_config.distributed_executor_backend == "external_launcher"
        self._seconds = None if own_clocks else settings.prefill_seconds()
        self._tokens_each = 1 + config.num_speculative_tokens
        self._tokens_a_second = 0.0
        self._starts: dict[int, float] = {}  # Several at once under pipeline parallelism.

    @staticmethod
    def of(scheduler: Scheduler) -> PrefillBound:
        if "hw_prefill_bound" not in vars(scheduler):
            vars(scheduler)["hw_prefill_bound"] = PrefillBound(scheduler)
        return vars(scheduler)["hw_prefill_bound"]

    def _least(self, decoding: set[str]) -> int:
        """The fewest tokens with which any prompt can advance."""
        scheduler = self._scheduler
        # A hybrid model's chunks must hold a whole block.
        least = scheduler.cache_config.block_size
        if scheduler.scheduler_config.disable_chunked_mm_input:
            prompts = (each for name, each in scheduler.requests.items() if name not in decoding)
            items = (item for prompt in prompts for item in prompt.mm_features)
            least = max([least, *(item.mm_position.length for item in items)])
        return least

    def _limit(self, decoding: set[str], seconds: float) -> None:
        scheduler, config = self._scheduler, self._scheduler.scheduler_config
        # vLLM serves requests in order, so the prompts ahead of a decoding one share the chunk.
        order = [each.request_id in decoding for each in scheduler.running]
        ahead = max(len(order) - order[::-1].index(True) - len(decoding), 1)
        share = max(self._least(decoding), int(self._tokens_a_second * seconds) // ahead)
        tokens = len(decoding) * self._tokens_each + ahead * share
        scheduler.max_num_scheduled_tokens = min(scheduler.max_num_scheduled_tokens, tokens)
        config.long_prefill_token_threshold = min(
            config.long_prefill_token_threshold or share, share
        )

    def schedule(self, schedule: Callable[[], SchedulerOutput], bounded: bool) -> SchedulerOutput:
        scheduler, config = self._scheduler, self._scheduler.scheduler_config
        start, running = time.perf_counter(), scheduler.running
        decoding = {
            each.request_id
            for each in running
            if each.num_output_tokens and not each.is_prefill_chunk
        }
        budget, threshold = scheduler.max_num_scheduled_tokens, config.long_prefill_token_threshold
        bounded &= config.enable_chunked_prefill and 0 < len(decoding) < len(scheduler.requests)
        if bounded and self._seconds:
            self._limit(decoding, self._seconds)
        try:
            step = schedule()
        finally:
            scheduler.max_num_scheduled_tokens = budget
            config.long_prefill_token_threshold = threshold
        if not decoding.issuperset(step.num_scheduled_tokens):
            self._starts[id(step)] = start
        return step

    def completed(self, step: SchedulerOutput) -> None:
        if start := self._starts.pop(id(step), None):
            self._tokens_a_second = step.total_num_scheduled_tokens / (time.perf_counter() - start)
