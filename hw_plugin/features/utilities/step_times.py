"""The worker's record of how long each step's forward pass and encoding took."""

import itertools
import time
from collections import deque

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.model_states.interface import ModelState

from hw_plugin.config import settings
from hw_plugin.config.subclassing import extend
from hw_plugin.features.utilities.steps import HISTORY
from hw_plugin.hooks.worker import Runner, StepReport, WorkerHooks


class _TimedEncoder(ModelState):
    timed_runner: Runner

    def execute_mm_encoder(self, scheduled_encoder_inputs: dict[str, list[int]]) -> None:
        start = time.perf_counter()
        super().execute_mm_encoder(scheduled_encoder_inputs)
        if scheduled_encoder_inputs:
            self.timed_runner.report.encoder_seconds += time.perf_counter() - start


class StepTimes(WorkerHooks):
    def prepare(self) -> None:
        runner = self.runner
        # The margin is for steps that this worker has run and the engine has not yet seen end.
        self._reports: deque[StepReport] = deque(maxlen=2 * HISTORY)
        self._count = 0
        runner.model.register_forward_pre_hook(self._enter)
        runner.model.register_forward_hook(self._leave)
        extend(runner.model_state, _TimedEncoder).timed_runner = runner  # type: ignore[type-abstract]

    @staticmethod
    def applies(runner: Runner) -> object:
        return settings.hijack_is_on("engine_utilities")

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since timings do not depend on the weights."""

    def _enter(self, *_: object) -> None:
        self._start = time.perf_counter()

    def _leave(self, *_: object) -> None:
        self.runner.report.forward_seconds += time.perf_counter() - self._start

    def before_step(self, step: SchedulerOutput) -> None:
        if step.total_num_scheduled_tokens:
            self._reports.append(self.runner.report)
            self._count += 1

    def after_step(self) -> None:
        """Repeats the step's report for each later pass, as the engine logs one step a pass."""
        more = self.runner.report.passes - 1
        self._reports.extend([self.runner.report] * more)
        self._count += more

    def seconds(self, first: int, count: int) -> list[tuple[float, float]]:
        start = max(0, first - (self._count - len(self._reports)))
        chosen = itertools.islice(self._reports, start, start + count)
        return [(each.forward_seconds / each.passes, each.encoder_seconds) for each in chosen]
