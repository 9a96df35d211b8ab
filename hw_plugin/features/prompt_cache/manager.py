"""The scheduler's side: which entries there are, and which of those written may stand.

Workers write an entry under a temporary name. It gets its own only here, because only the scheduler
hears from every rank whether the step that computed it went wrong. A thread does the renaming,
since a slow disk must not hold up a step.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from vllm.v1.kv_offload.base import (
    LoadStoreSpec,
    OffloadKey,
    OffloadPolicy,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
)
from vllm.v1.kv_offload.fs.manager import FSOffloadingManager

from hw_plugin.config.vllm_types import ScheduleEndContext, StepEndContext, StepResult
from hw_plugin.features.prompt_cache.folder import Names, temporary

# By logger, what vLLM adds to the worker's line about a failed load, which has the cause.
_ECHOES = {
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler": "KV offload load job",
    "vllm.v1.core.sched.scheduler": "Recovered from KV load failure",
}


def _is_no_echo(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(_ECHOES[record.name])


@dataclass
class Entries(LoadStoreSpec):
    """What the workers are to load or store."""

    names: Names
    keys: list[OffloadKey]
    times: list[int]  # When each was last used, in nanoseconds.
    job: str  # It tells this job's temporary files from those of any other.


def _settle(stores: list[tuple[OffloadKey, Entries]], stands: bool) -> None:
    """Gives each temporary file its entry's name, or deletes it."""
    for key, entries in stores:
        for entry in entries.names.of_every_rank(key):
            # There is no such file if the entry was there before, or could not be written.
            with suppress(OSError):
                written = temporary(entry, entries.job)
                written.rename(entry) if stands else written.unlink()


class Manager(FSOffloadingManager):
    def __init__(self, root: Path) -> None:
        super().__init__(file_mapper=cast(Any, self))
        self.names = Names(root)
        self._arrivals: dict[str, int] = {}
        self._uncommitted: dict[OffloadKey, Entries] = {}
        self._spoilt_jobs: set[str] = set()
        self._renamer = ThreadPoolExecutor(1, "prompt-cache-rename")
        # Each job's renames, and what then tells vLLM. Until then a lookup of its keys waits.
        self._renames: deque[tuple[Future[None], Callable[[], None] | None]] = deque()
        for name in _ECHOES:
            logging.getLogger(name).addFilter(_is_no_echo)

    def get_file_name(self, key: OffloadKey) -> str:
        return str(self.names.entry(key, 0))

    def get_all_rank_file_names(self, key: OffloadKey) -> list[str]:
        return [*map(str, self.names.of_every_rank(key))]

    def _remember(self, key: OffloadKey) -> None:
        """Does nothing: another server may evict any entry, so each request checks the disk."""

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        self._arrivals[req_context.req_id] = time.time_ns()
        # A prefix that is found in memory is offered too, and so counts as used.
        return RequestOffloadingContext(OffloadPolicy.REQUEST_LEVEL)

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._arrivals.pop(req_context.req_id, None)
        super().on_request_finished(req_context)

    def _entries(self, keys: Collection[OffloadKey], request: ReqContext) -> Entries:
        # An entry is useless without those before it, so later ones are made to look older.
        arrival = self._arrivals.get(request.req_id, 0)
        times = [arrival - (request.get_offload_key_position(key) or 0) for key in keys]
        return Entries(self.names, [*keys], times, secrets.token_hex(8))

    def prepare_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> Entries:
        return self._entries(keys, req_context)

    def prepare_store(
        self, keys: Collection[OffloadKey], req_context: ReqContext, **options: Any
    ) -> PrepareStoreOutput | None:
        has_failed = req_context.req_id not in self._arrivals
        output = super().prepare_store(() if has_failed else keys, req_context, **options)
        assert output
        output.store_spec = entries = self._entries(output.keys_to_store, req_context)
        self._uncommitted |= dict.fromkeys(entries.keys, entries)
        return output

    def discard_unconfirmed(self, failed: Collection[str]) -> None:
        """Discards all pending stores, since other requests may have reused the failed ones' KV."""
        self._spoilt_jobs |= {entries.job for entries in self._uncommitted.values()}
        for request in failed:
            self._arrivals.pop(request, None)

    def complete_store(
        self, keys: Collection[OffloadKey], req_context: ReqContext, **options: Any
    ) -> None:
        stores = [(key, self._uncommitted.pop(key)) for key in keys]
        is_spoilt = any(entries.job in self._spoilt_jobs for _, entries in stores)
        if not self._uncommitted:
            self._spoilt_jobs.clear()
        options["success"] = stands = options.get("success", True) and not is_spoilt
        complete = partial(super().complete_store, [*keys], req_context, **options)
        self._renames.append((self._renamer.submit(_settle, stores, stands), complete))

    def has_pending_work(self) -> bool:
        """Whether renames are pending. vLLM 0.35 calls this; later ones use the two hooks below."""
        return bool(self._renames)

    def on_schedule_end(self, context: ScheduleEndContext) -> bool:
        while self._renames and self._renames[0][0].done():
            if complete := self._renames.popleft()[1]:
                complete()
        return super().on_schedule_end(context) or self.has_pending_work()

    def on_step_end(self, context: StepEndContext) -> StepResult:
        result = super().on_step_end(context)
        return replace(result, pending=result.pending or self.has_pending_work())

    def reset_cache(self) -> None:
        self._uncommitted.clear()
        # vLLM forgets these keys now, and may store them again before their renames end.
        self._renames = deque((renames, None) for renames, _ in self._renames)
        super().reset_cache()

    def shutdown(self) -> None:
        self._renamer.shutdown()
        super().shutdown()
