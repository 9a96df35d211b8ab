"""Logs the progress of a prompt that takes long."""

import time
from dataclasses import dataclass

from hw_plugin import logger
from hw_plugin.config.vllm_types import Scheduler
from hw_plugin.hooks.policy import Policy, Step

_EVERY_SECONDS = 10


@dataclass(frozen=True)
class Mark:
    tokens: int
    time: float


def seconds_left(marks: list[Mark], total: int) -> float:
    """Estimates the prefill time left, extrapolating the rise in attention's cost per token."""
    first, last = marks[:2], marks[-2:]
    places = [(start.tokens + end.tokens) / 2 for start, end in (first, last)]
    costs = [(end.time - start.time) / (end.tokens - start.tokens) for start, end in (first, last)]
    growth = max(0, costs[1] - costs[0]) / (places[1] - places[0] or 1)
    done = marks[-1].tokens
    return (total - done) * (costs[1] + growth * ((done + total) / 2 - places[1]))


class PrefillProgress(Policy):
    hijacks = ("prefill_progress",)

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
        # By request, where its prefill began and each place that has been logged.
        self._marks: dict[str, list[Mark]] = {}
        self._reached: dict[Step, dict[str, int]] = {}

    def after_schedule(self, step: Step) -> None:
        for name in step.output.finished_req_ids:
            self._marks.pop(name, None)
        for name, count in step.output.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            if (reached := request.num_computed_tokens) < request.num_prompt_tokens:
                marks = self._marks.get(name)
                if not marks or marks[-1].tokens >= reached:  # It may have been preempted.
                    self._marks[name] = [Mark(reached - count, step.start)]
                self._reached.setdefault(step, {})[name] = reached

    def after_update(self, step: Step) -> None:
        for name, reached in self._reached.pop(step, {}).items():
            request, marks = self.scheduler.requests.get(name), self._marks.get(name)
            now = time.perf_counter()
            if not (request and marks) or reached <= marks[-1].tokens:
                continue
            if now - marks[-1].time >= _EVERY_SECONDS:
                marks.append(Mark(reached, now))
                total = request.num_prompt_tokens
                left = seconds_left(marks, total)
                logger.info("Prefill: %d of %d tokens, about %.0f s left.", reached, total, left)
