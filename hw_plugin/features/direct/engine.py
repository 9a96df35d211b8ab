"""The engine core's half: it answers batches while its main thread waits for other input."""

import os
import queue
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection
from typing import Any, cast

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCoreProc, EngineShutdownState
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

from hw_plugin import logger
from hw_plugin.config import slow_paths
from hw_plugin.config.subclassing import extend
from hw_plugin.features.direct.batch import Batch, BatchRunner, can_run
from hw_plugin.features.direct.results import Results
from hw_plugin.hooks.policy import Limits, Step, policies_of
from hw_plugin.hooks.worker import Runner

# A client that has more to send does so sooner than this after its last answer.
_DRAINED_SECONDS = 0.5


class _Answerer:
    def __init__(self, core: EngineCoreProc, runner: Runner, client: Connection) -> None:
        self._core, self._runner, self.client = core, runner, client
        self._batches = BatchRunner(runner)

    @contextmanager
    def _step(self, lengths: list[int]) -> Iterator[None]:
        """Sends the policies and the worker's hooks the events of a step with these prompts."""
        policies = policies_of(self._core)
        step = Step(Limits.of(cast("Scheduler", self._core.scheduler)), unscheduled=lengths)
        step.output, step.result = SchedulerOutput.make_empty(), EMPTY_MODEL_RUNNER_OUTPUT
        step.output.total_num_scheduled_tokens = sum(lengths)
        for policy in policies:
            policy.before_schedule(step)
        for policy in policies:
            policy.after_schedule(step)
        self._runner.begin_step(step.output)
        yield
        self._runner.end_step()
        for policy in policies:
            policy.before_update(step)
        for policy in policies:
            policy.after_update(step)

    def _results(self, batch: Batch) -> Results | None:
        try:
            return Results.of(self._batches.run(batch), self._core.get_weight_version())
        except Exception:
            logger.debug("A batch failed, and goes to the scheduler.", exc_info=True)
            return None

    def _send(self, results: Results | None) -> None:
        with suppress(ConnectionError):  # The next read finds the client gone.
            self.client.send(results)

    def answer(self) -> None:
        try:
            batch = self.client.recv()
        except (EOFError, ConnectionError):
            return self.client.close()
        if self._core.is_sleeping():
            return self._send(None)
        # The step's books are kept after the answer, while the client reads it.
        with self._step([len(ids) for ids, _ in batch]):
            self._send(self._results(batch))

    def drain(self) -> None:
        """Answers the client's queued batches before shutdown, as the engine cannot see them."""
        deadline = time.monotonic() + self._core.vllm_config.shutdown_timeout
        while not self.client.closed and time.monotonic() < deadline:
            if not self.client.poll(_DRAINED_SECONDS):
                return
            self.answer()


class _AnsweringQueue(queue.Queue[Any]):
    """The engine's input queue. A wait on it is also a wait for the client's next batch."""

    answerer: _Answerer
    poller: select.poll
    doorbell: int  # An eventfd, which makes `put` something that can be polled.

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        super().put(item, block, timeout)
        os.eventfd_write(self.doorbell, 1)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        while block and self.empty() and not self.answerer.client.closed:
            if self.doorbell in dict(self.poller.poll()):
                os.eventfd_read(self.doorbell)
            else:
                self.answerer.answer()
        return super().get(block, timeout)


class _DrainingCore(EngineCoreProc):
    input_queue: _AnsweringQueue

    def _handle_shutdown(self) -> bool:
        if self.shutdown_state == EngineShutdownState.REQUESTED:
            self.input_queue.answerer.drain()
        return super()._handle_shutdown()


def connect(core: EngineCoreProc, address: str) -> bool:
    """Connects to a client that listens there, if this model can take the direct path."""
    runner = core.model_executor.driver_worker.model_runner
    if not can_run(runner):
        slow_paths.note(
            "This encoder keeps state for a request, so each goes through the scheduler."
        )
        return False
    inputs: Any = core.input_queue
    inputs.answerer = _Answerer(core, runner, Client(address))
    inputs.doorbell, inputs.poller = os.eventfd(0), select.poll()
    for readable in inputs.doorbell, inputs.answerer.client:
        inputs.poller.register(readable, select.POLLIN)
    extend(inputs, _AnsweringQueue)
    extend(core, _DrainingCore)
    return True
