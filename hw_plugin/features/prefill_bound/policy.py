"""Limits the prefill in a step by time, while any request is decoding.

A decoding request gets one token from each step, so a long prompt in that step freezes its stream.
vLLM limits a step by tokens, and no one number suits every model and processor. So the limit is set
anew for each step, from the rate of the last step that had a prefill. A decoding request has had
its own prefill, so there always is one.
"""

import time

from hw_plugin.config import settings
from hw_plugin.config.model import has_own_clocks
from hw_plugin.config.vllm_types import Scheduler, VllmConfig
from hw_plugin.hooks.policy import Limits, Policy, Step


class PrefillBound(Policy):
    hijacks = ("bounded_prefill",)

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self._seconds = settings.prefill_seconds() or 0
        self._tokens_a_second = 0.0
        self._decoding: set[str] = set()
        self._prefills: set[Step] = set()

    @staticmethod
    def applies(config: VllmConfig) -> object:
        return settings.prefill_seconds() and not has_own_clocks(config)

    def _least(self, decoding: set[str]) -> int:
        """The fewest tokens with which any prompt can advance."""
        scheduler = self.scheduler
        # A hybrid model's chunks must hold a whole block.
        least = scheduler.cache_config.block_size
        if scheduler.scheduler_config.disable_chunked_mm_input:
            prompts = (each for name, each in scheduler.requests.items() if name not in decoding)
            items = (item for prompt in prompts for item in prompt.mm_features)
            least = max([least, *(item.mm_position.length for item in items)])
        return least

    def _limit(self, limits: Limits, decoding: set[str]) -> None:
        # vLLM serves requests in order, so the prompts ahead of a decoding one share the chunk.
        order = [each.request_id in decoding for each in self.scheduler.running]
        ahead = max(len(order) - order[::-1].index(True) - len(decoding), 1)
        share = max(self._least(decoding), int(self._tokens_a_second * self._seconds) // ahead)
        drafts = sum(len(each.spec_token_ids) for each in self.scheduler.running)
        limits.tokens = min(limits.tokens, len(decoding) + drafts + ahead * share)
        limits.tokens_per_prompt = min(limits.tokens_per_prompt or share, share)

    def before_schedule(self, step: Step) -> None:
        self._decoding = {
            each.request_id
            for each in self.scheduler.running
            if each.num_output_tokens and not each.is_prefill_chunk
        }
        is_mixed = 0 < len(self._decoding) < len(self.scheduler.requests)
        if is_mixed and step.limits.chunks_prompts and not step.whole_prompts:
            self._limit(step.limits, self._decoding)

    def after_schedule(self, step: Step) -> None:
        if not self._decoding.issuperset(step.output.num_scheduled_tokens):
            self._prefills.add(step)

    def before_update(self, step: Step) -> None:
        if step in self._prefills:
            self._prefills.remove(step)
            seconds = time.perf_counter() - step.start
            self._tokens_a_second = step.output.total_num_scheduled_tokens / seconds
