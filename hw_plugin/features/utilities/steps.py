"""What the scheduler put in each step, and how long the step took."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, replace

from hw_plugin.config.vllm_types import Scheduler
from hw_plugin.hooks.policy import Policy, Step

HISTORY = 10_000


def keys_seen(start: int, end: int, window: int | None = None) -> int:
    """How many keys the tokens at positions [start, end) attend to, all together."""

    def up_to(count: int) -> int:
        rising = min(count, window or count)
        return rising * (rising + 1) // 2 + (count - rising) * rising

    return up_to(end) - up_to(start)


@dataclass(slots=True)
class LoggedStep:
    prefill_tokens: int = 0
    decode_tokens: int = 0
    # Tokens and keys together tell one workload from another.
    prefill_keys: int = 0
    decode_keys: int = 0
    number: int = 0
    start: float = 0.0
    end: float = 0.0

    @classmethod
    def of(cls, scheduler: Scheduler, scheduled: Step) -> LoggedStep:
        """Counts a step's work. Call it right after schedule(), which marks tokens computed."""
        output, prompts = scheduled.output, scheduled.unscheduled
        step = cls(sum(prompts), prefill_keys=sum(keys_seen(0, length) for length in prompts))
        admitted = {request.req_id for request in output.scheduled_new_reqs}
        for request_id, count in output.num_scheduled_tokens.items():
            request = scheduler.requests[request_id]
            end = request.num_computed_tokens
            newest = end > request.num_prompt_tokens and not request.is_prefill_chunk
            drafts = len(output.scheduled_spec_decode_tokens.get(request_id, ()))
            if count == 1 + drafts and newest and request_id not in admitted:
                step.decode_tokens += count
                step.decode_keys += keys_seen(end - count, end)
            else:
                step.prefill_tokens += count
                step.prefill_keys += keys_seen(end - count, end)
        return step


class StepLog(Policy):
    """Logs the steps that scheduled tokens, numbered from the engine's start as workers do."""

    hijacks = ("engine_utilities", "engine_metrics")

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        self.finished: deque[LoggedStep] = deque(maxlen=HISTORY)
        self.dropped = 0
        self._in_flight: dict[Step, LoggedStep] = {}
        self._count = 0
        self.is_measuring = False  # From init_metric until its figures are read.

    def clear(self) -> None:
        self.finished.clear()
        self._in_flight.clear()
        self.dropped = 0

    def after_schedule(self, step: Step) -> None:
        step.is_measured = self.is_measuring
        if step.output.total_num_scheduled_tokens:
            logged = self._in_flight[step] = LoggedStep.of(self.scheduler, step)
            logged.number, logged.start = self._count, step.start
            self._count += 1

    def after_update(self, step: Step) -> None:
        if logged := self._in_flight.pop(step, None):
            self._add(logged, step.passes)

    def _add(self, step: LoggedStep, passes: int) -> None:
        """Logs a step once for each of its passes, with equal shares of its time."""
        seconds = (time.perf_counter() - step.start) / passes
        self._count += passes - 1
        for later in range(passes):
            start, keys = (
                step.start + later * seconds,
                step.decode_keys + later * step.decode_tokens,
            )
            self.dropped += len(self.finished) == HISTORY
            self.finished.append(
                replace(
                    step,
                    number=step.number + later,
                    decode_keys=keys,
                    start=start,
                    end=start + seconds,
                )
            )
