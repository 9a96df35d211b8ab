"""The engine-core clients' half: they queue requests, and keep one batch with the engine."""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
import time
from collections import OrderedDict
from collections.abc import Iterator
from multiprocessing.connection import Connection, Listener
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.v1.engine import (
    EngineCoreEvent,
    EngineCoreEventType,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    FinishReason,
)
from vllm.v1.engine.core_client import AsyncMPClient, SyncMPClient
from vllm.v1.metrics.stats import PrefillStats, SchedulerStats

from hw_plugin.config import slow_paths
from hw_plugin.config.model import is_encoder
from hw_plugin.config.subclassing import extend
from hw_plugin.features.fairness.fair_batches import in_turns

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from hw_plugin.features.direct.results import Results

CONNECT = "connect_direct_client"  # The engine core's name for engine.connect.


def _obstacle(config: VllmConfig, clients: int) -> str | None:
    """Returns what in the configuration needs the scheduler. The engine checks the model itself."""
    model, parallel, scheduler = (
        config.model_config,
        config.parallel_config,
        config.scheduler_config,
    )
    observed = config.observability_config
    found = {
        "LoRA": config.lora_config,
        "a KV connector": config.kv_transfer_config,
        "a profiler": config.profiler_config.profiler,
        "reports on each step": observed.enable_logging_iteration_details
        or observed.enable_mfu_metrics,
        "a multimodal model": model.is_multimodal_model,
        "another scheduler or policy": scheduler.policy != "fcfs" or scheduler.scheduler_cls,
        "another worker class": parallel.worker_cls != "hw_plugin.worker.worker.HwWorker",
        "workers in other processes": parallel.distributed_executor_backend != "uni",
        "data parallelism": (parallel.data_parallel_size, parallel.data_parallel_size_local)
        != (1, 1),
        "several API servers": clients > 1,
    }
    return next((name for name, hit in found.items() if hit), None)


@contextlib.contextmanager
def _listening() -> Iterator[Listener]:
    """Listens on a socket beside vLLM's, in a private folder since its data is unpickled."""
    with (
        tempfile.TemporaryDirectory(dir=envs.VLLM_RPC_BASE_PATH) as folder,
        Listener(f"{folder}/socket") as listener,
    ):
        yield listener


class _Batches:
    def __init__(self, config: VllmConfig, collect_stats: bool) -> None:
        self.engine: Connection | None = None
        self.waiting: OrderedDict[str, tuple[EngineCoreRequest, float]] = OrderedDict()
        self.sent: list[tuple[EngineCoreRequest, float]] = []
        self._limits, self._collect_stats = config.scheduler_config, collect_stats
        self._sent_at = 0.0
        # Whether a server has added texts that still need their turns. An offline caller has none.
        self.has_newcomers = False
        self.pauses = 0  # While any is under way, no batch is sent.

    def add(self, request: EngineCoreRequest) -> bool:
        """Queues a request, or returns False if it must go through the scheduler."""
        params = request.pooling_params
        # A late-interaction query is kept in the worker for its documents.
        is_plain = params and not (params.late_interaction_params or request.abort_immediately)
        if not (self.engine and is_plain and request.prompt_token_ids):
            return False
        self.waiting[request.request_id] = request, time.monotonic()
        return True

    def drop(self, request_ids: list[str]) -> None:
        """Removes waiting requests. The output processor ignores results of those already sent."""
        for name in request_ids:
            self.waiting.pop(name, None)

    def give_back(self) -> list[EngineCoreRequest]:
        """Removes and returns the waiting requests, to be sent through the scheduler."""
        requests = [request for request, _ in self.waiting.values()]
        self.waiting.clear()
        return requests

    def is_full(self) -> bool:
        return len(self.waiting) >= self._limits.max_num_seqs

    def send(self) -> None:
        """Sends the next batch, unless the engine still has one."""
        if self.sent or self.pauses or not self.waiting:
            return
        if self.has_newcomers and len(self.waiting) > 1:
            for name in in_turns(self.waiting):
                self.waiting.move_to_end(name)
        room, self.has_newcomers = self._limits.max_num_batched_tokens, False
        while self.waiting and len(self.sent) < self._limits.max_num_seqs:
            room -= len(next(iter(self.waiting.values()))[0].prompt_token_ids or ())
            if room < 0 and self.sent:
                break
            self.sent.append(self.waiting.popitem(last=False)[1])
        self._sent_at = time.monotonic()
        assert self.engine
        with contextlib.suppress(ConnectionError):  # `receive` then finds the engine gone.
            self.engine.send([(r.prompt_token_ids, r.pooling_params) for r, _ in self.sent])

    def receive(self) -> EngineCoreOutputs | list[EngineCoreRequest]:
        """Waits for the batch's outputs, or else gives back requests to send the usual way."""
        assert self.engine
        results: Results | None
        try:
            results = self.engine.recv()
        except (EOFError, ConnectionError):  # The usual way reports a dead engine.
            self.engine, results = None, None
        batch, sent_at, self.sent = self.sent, self._sent_at, []
        if not results:
            return [request for request, _ in batch] + self.give_back()
        self.send()  # The engine works on the next batch while these outputs are processed.
        pairs = zip(batch, results.tensors(), strict=True)
        outputs = [self._output(request, x, queued, sent_at) for (request, queued), x in pairs]
        stats = None
        if self._collect_stats:
            stats = SchedulerStats(
                num_running_reqs=len(self.sent), num_waiting_reqs=len(self.waiting)
            )
        return EngineCoreOutputs(
            outputs=outputs, scheduler_stats=stats, weight_version=results.weight_version
        )

    def _output(
        self, request: EngineCoreRequest, result: Any, queued: float, sent: float
    ) -> EngineCoreOutput:
        tokens, kinds = len(request.prompt_token_ids or ()), EngineCoreEventType
        return EngineCoreOutput(
            request.request_id,
            [],
            pooling_output=result,
            finish_reason=FinishReason.STOP,
            events=[EngineCoreEvent(kinds.QUEUED, queued), EngineCoreEvent(kinds.SCHEDULED, sent)],
            trace_headers=request.trace_headers,
            prefill_stats=PrefillStats(num_prompt_tokens=tokens, num_computed_tokens=tokens),
        )


class _SyncClient(SyncMPClient):
    batches: _Batches

    def connect(self) -> None:
        with _listening() as listener:
            if self.call_utility(CONNECT, listener.address):
                self.batches.engine = listener.accept()

    def add_request(self, request: EngineCoreRequest) -> None:
        if not self.batches.add(request):
            super().add_request(request)
        elif self.batches.is_full():
            self.batches.send()

    def abort_requests(self, request_ids: list[str]) -> None:
        self.batches.drop(request_ids)
        super().abort_requests(request_ids)

    def _receive(self) -> EngineCoreOutputs:
        if not isinstance(answer := self.batches.receive(), list):
            return answer
        for request in answer:
            super().add_request(request)
        return EngineCoreOutputs()

    def get_output(self) -> EngineCoreOutputs:
        self.batches.send()
        return self._receive() if self.batches.sent else super().get_output()

    def call_utility(self, method: str, *args: Any) -> Any:
        """Reads any pending batch's answer first, since the engine may be blocked writing it."""
        for request in self.batches.give_back():
            super().add_request(request)
        if self.batches.sent:
            self.outputs_queue.put_nowait(self._receive())
        return super().call_utility(method, *args)


class _AsyncClient(AsyncMPClient):
    batches: _Batches
    _connecting: asyncio.Task[None] | None = None
    _exchanging: asyncio.Task[None] | None = None

    async def _connect(self) -> None:
        with _listening() as listener:
            if await self.call_utility_async(CONNECT, listener.address):
                self.batches.engine = listener.accept()

    async def _answered(self) -> None:
        assert self.batches.engine
        loop, ready, socket = (
            asyncio.get_running_loop(),
            asyncio.Event(),
            self.batches.engine.fileno(),
        )
        loop.add_reader(socket, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(socket)
            os.set_blocking(socket, True)  # uvloop has changed that, and a message is read whole.

    async def _exchange(self) -> None:
        try:
            while self.batches.waiting or self.batches.sent:
                self.batches.send()
                if self.batches.sent:
                    await self._answered()
                    answer = self.batches.receive()
                else:  # Only now, since an engine with other work would not answer its batch.
                    answer = self.batches.give_back()
                if isinstance(answer, list):
                    for request in answer:
                        await super().add_request_async(request)
                else:
                    self.outputs_queue.put_nowait(answer)
        except Exception as error:  # The output handler ends every request with it.
            self.outputs_queue.put_nowait(error)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        self._connecting = self._connecting or asyncio.create_task(self._connect())
        await asyncio.shield(self._connecting)
        if not self.batches.add(request):
            await super().add_request_async(request)
            return
        self.batches.has_newcomers = True
        if not self._exchanging or self._exchanging.done():
            self._exchanging = asyncio.create_task(self._exchange())

    async def call_utility_async(self, method: str, *args: Any) -> Any:
        """Empties the direct path before a pause, which only affects the scheduler's requests."""
        if method not in ("pause_generation", "pause_scheduler", "sleep"):
            return await super().call_utility_async(method, *args)
        self.batches.pauses += 1
        try:
            if self._exchanging:
                await asyncio.shield(self._exchanging)
            return await super().call_utility_async(method, *args)
        finally:
            self.batches.pauses -= 1

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        self.batches.drop(request_ids)
        await super().abort_requests_async(request_ids)


def attach(client: Any, config: VllmConfig, collect_stats: bool) -> None:
    """Gives one of vLLM's clients the direct path, if it is its engine's only client."""
    if not is_encoder(config.model_config):
        return
    if obstacle := _obstacle(config, getattr(client, "client_count", 1)):
        slow_paths.note(f"With {obstacle}, this encoder's requests go through the scheduler.")
        return
    client.batches = _Batches(config, collect_stats)
    if isinstance(client, SyncMPClient):
        extend(client, _SyncClient).connect()
    else:
        extend(client, _AsyncClient)
