"""Steers vLLM's scheduler so that a step is all prefill or all decode, and prompts go whole.

The scheduler has no such mode. So before each step this makes the running requests of the
other kind ineligible for one step, stops admissions in a decode step, and turns chunking off unless
the next prompt is longer than a whole step.
"""

import time

from hw_plugin.config.vllm_types import Request, Scheduler
from hw_plugin.hooks.policy import Policy, Step

# The longest that a prompt waits for others to make up min_prefill_batch, in seconds.
PATIENCE = 0.5


def _prefilling(request: Request) -> bool:
    """Whether a request is in prefill. A preempted one's newest token counts as a decode."""
    last = max(request.num_prompt_tokens, request.num_tokens - 1)
    return request.is_prefill_chunk and request.num_computed_tokens < last


class Unchunked(Policy):
    hijacks = ("engine_utilities",)
    _batch: int | None = None
    _is_prefill = False

    def switch(self, min_prefill_batch: int | None) -> None:
        """Turns unchunked scheduling on with this batch size, or off if it is None."""
        self._batch = min_prefill_batch
        self._waiting_since: float | None = None
        self._admitting = False
        # After a prefill step that could admit nothing: the request counts then, and when.
        self._stalled: tuple[tuple[int, int], float] | None = None

    def _prefill_is_due(self, scheduler: Scheduler, batch: int) -> bool:
        now, counts = time.monotonic(), scheduler.get_request_counts()
        running, waiting = counts
        if not waiting:
            self._waiting_since, self._admitting = None, False
        elif not self._admitting:
            self._waiting_since = self._waiting_since or now
            self._admitting = waiting >= batch or now - self._waiting_since >= PATIENCE
        # Decoding frees the blocks that the prompts are waiting for.
        if self._stalled and running:
            counts_then, then = self._stalled
            if counts == counts_then and now - then < PATIENCE:
                return False
        has_room = running < scheduler.max_num_active_reqs
        return (self._admitting and has_room) or any(map(_prefilling, scheduler.running))

    def before_schedule(self, step: Step) -> None:
        scheduler, limits = self.scheduler, step.limits
        self._is_prefill = bool(self._batch and self._prefill_is_due(scheduler, self._batch))
        if not self._batch:
            return
        for request in scheduler.running:
            if _prefilling(request) != self._is_prefill:
                # It sits out the coming step, which is current_step + 1.
                turn = max(request.next_decode_eligible_step, scheduler.current_step + 2)
                request.next_decode_eligible_step = turn
        first = scheduler.waiting.peek_request() if scheduler.waiting else None
        step.whole_prompts = True
        limits.chunks_prompts = bool(first and first.num_tokens > limits.tokens)
        if not (self._is_prefill and self._admitting):
            limits.requests = 0
        elif limits.chunks_prompts:
            limits.requests = min(limits.requests, len(scheduler.running) + 1)

    def after_schedule(self, step: Step) -> None:
        if self._is_prefill:
            stalled = self.scheduler.get_request_counts(), time.monotonic()
            self._stalled = None if step.output.total_num_scheduled_tokens else stalled
