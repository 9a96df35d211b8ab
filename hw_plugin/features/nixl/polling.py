"""Lets KV transfers progress between steps, which vLLM's CPU runner does not."""

import time
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.kv_connector import ActiveKVConnector

from hw_plugin.config.subclassing import extend
from hw_plugin.features.nixl.push_watch import PushWatch
from hw_plugin.hooks.worker import WorkerHooks

# A worker with a process of its own polls this often, for this long after a step, and then
# sleeps. An engine with transfers outstanding keeps taking steps, so none is left waiting.
_INTERVAL, _WINDOW = 0.002, 0.5


def _merge(into: KVConnectorOutput, other: KVConnectorOutput) -> None:
    sent = {*(into.finished_sending or ()), *(other.finished_sending or ())}
    received = {*(into.finished_recving or ()), *(other.finished_recving or ())}
    into.finished_sending, into.finished_recving = sent or None, received or None
    into.failed_recving = {*into.failed_recving, *other.failed_recving}
    into.invalid_block_ids = {*into.invalid_block_ids, *other.invalid_block_ids}


class PollingKVConnector(ActiveKVConnector):
    """A mixin for the runner's connector, which has already registered the caches.

    What a poll finds is held, and reaches the scheduler with the next step's output.
    """

    def start_polling(self) -> None:
        self._held = KVConnectorOutput()
        self._pushes = PushWatch(self.kv_connector)
        self._last_step = self._last_poll = 0.0

    def poll(self) -> Any:
        """Polls the transfers, and returns all the results held since the last step."""
        self._last_poll = time.monotonic()
        if self.kv_connector.supports_transfer_polling and not self._disabled:
            results = self.kv_connector.get_transfer_results(set())
            found = KVConnectorOutput(
                finished_sending=results.finished_sending,
                finished_recving=results.finished_recving,
                failed_recving=results.failed_recving,
                invalid_block_ids=self.kv_connector.get_block_ids_with_load_errors(),
            )
            _merge(self._held, found)
        return self._held

    def next_poll_time(self) -> float | None:
        recent = time.monotonic() - self._last_step < _WINDOW
        return self._last_poll + _INTERVAL if recent else None

    def pre_forward(
        self,
        scheduler_output: SchedulerOutput,
        input_batch: InputBatch | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        super().pre_forward(scheduler_output, input_batch, *args, **options)
        self._pushes.awaiting(scheduler_output.kv_connector_metadata)
        if input_batch is None or self._disabled:
            return
        # vLLM starts transfers after the forward pass, which on a CPU can take seconds. The peer
        # is answered first, and the transfer runs meanwhile.
        if self._pending_load_kwargs is not None:
            self._start_load_kv()
        self.poll()

    def post_forward(self, finished_req_ids: set[str]) -> Any:
        output = super().post_forward(finished_req_ids)
        if output is not None:
            _merge(output, self._held)
            self._held = KVConnectorOutput()
            self._last_step = self._last_poll = time.monotonic()
            self._pushes.after_step(output.finished_recving or (), finished_req_ids)
        return output


class TransferPolling(WorkerHooks):
    def cache_ready(self) -> None:
        if isinstance(self.runner.kv_connector, ActiveKVConnector):
            extend(self.runner.kv_connector, PollingKVConnector).start_polling()

    def weights_changed(self, from_checkpoint: bool) -> None:
        """Does nothing, since a reload is refused with NIXL."""
