"""The worker's side: moves blocks between the KV cache and files, on threads of its own."""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from vllm.v1.kv_offload.base import DevicePointers, LoadStoreSpec, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from hw_plugin import logger
from hw_plugin.features.prompt_cache import entry
from hw_plugin.features.prompt_cache.folder import Folder, temporary
from hw_plugin.features.prompt_cache.manager import Entries

# Enough reads at once to keep a disk busy while others are being checked.
_READERS = 8
# The most that waits in copies for a slow disk, once the engine has wanted its blocks back.
_MOST_HELD_BYTES = 256 << 20
# A disk that stays full or read-only is logged this often.
_REMINDER_SECONDS = 600


class _Block:
    """One block of each layer of a group, and the entry that it goes with."""

    def __init__(self, path: Path, used: int, parts: list[memoryview]) -> None:
        self.path, self.parts, self.size = path, parts, sum(map(len, parts))
        self._used, self._lock = used, threading.Lock()
        self.held: memoryview | None = None

    def touch(self, path: Path) -> None:
        os.utime(path, ns=(self._used, self._used))

    def release(self, keep: bool) -> None:
        """Stops reading the KV cache's memory, after copying the block to `held` if `keep`.

        A hybrid's last block is still being filled, so only a copy would match its checksum.
        """
        with self._lock:
            if self.parts and keep:
                self.held = np.concatenate(self.parts).data
            self.parts = []


@dataclass
class _Job:
    is_load: bool
    blocks: list[_Block]
    moves: list[Future[int]]  # Each gives the bytes that it has moved.
    start: float = field(default_factory=time.perf_counter)


class Transfers(OffloadingWorker):
    identity = ""  # Of this rank, with the weights that it holds now.

    def __init__(self, folder: Folder, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._readers = ThreadPoolExecutor(_READERS, "prompt-cache-read")
        self._writer = ThreadPoolExecutor(1, "prompt-cache-write")
        self._jobs: dict[int, _Job] = {}
        self._quiet_until = 0.0

    def _blocks(self, entries: Entries, pointers: DevicePointers) -> Iterator[_Block]:
        named = zip(entries.keys, entries.times, strict=True)
        addresses, sizes = pointers.ptrs.tolist(), pointers.sizes.tolist()
        for group in iter_pointer_groups(pointers, 1):
            for number in range(group.group_size):
                key, used = next(named)
                first = group.dev_ptr_offset + number
                places = range(
                    first, first + group.n_data_refs * group.group_size, group.group_size
                )
                parts = [(ctypes.c_char * sizes[i]).from_address(addresses[i]) for i in places]
                path = entries.names.entry(key, self._rank)
                yield _Block(path, used, [memoryview(part).cast("B") for part in parts])

    def _save(self, block: _Block, job: str) -> int:
        with suppress(OSError):
            block.touch(block.path)
            block.release(keep=False)
            block.held = None
            return 0
        block.release(keep=True)
        written = temporary(block.path, job)
        try:
            if block.held is None or block.path.exists():
                return 0
            descriptor = self._folder.create(written, entry.HEADER_BYTES + block.size)
            entry.write(descriptor, block.path, block.held)
            block.touch(written)
            return block.size
        except OSError as error:
            with suppress(OSError):
                written.unlink()
            if time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _REMINDER_SECONDS
                logger.warning("The prompt cache cannot save in %s: %s", written.parent, error)
            return 0
        finally:
            block.held = None

    def _load(self, block: _Block) -> int:
        try:
            entry.read(block.path, block.parts)
        except OSError as error:
            with suppress(OSError):
                block.path.unlink()  # Or it would never be written again.
            raise OSError(f"{block.path}: {error.strerror or error}") from None
        with suppress(OSError):  # A read-only cache still serves.
            block.touch(block.path)
        return block.size

    def _has_these_weights(self, entries: Entries) -> bool:
        return self.identity == entries.names.identities[self._rank]

    def submit_store(
        self, job_id: int, device_ptrs: DevicePointers, dst_spec: LoadStoreSpec
    ) -> bool:
        assert isinstance(dst_spec, Entries)
        blocks = [*self._blocks(dst_spec, device_ptrs)] if self._has_these_weights(dst_spec) else []
        moves = [self._writer.submit(self._save, block, dst_spec.job) for block in blocks]
        self._jobs[job_id] = _Job(False, blocks, moves)
        return True

    def submit_load(
        self,
        job_id: int,
        src_spec: LoadStoreSpec,
        device_ptrs: DevicePointers,
        expedited: bool = False,
    ) -> bool:
        assert isinstance(src_spec, Entries)
        blocks = [*self._blocks(src_spec, device_ptrs)]
        if self._has_these_weights(src_spec):
            moves = [self._readers.submit(self._load, block) for block in blocks]
        else:
            moves = [Future()]
            moves[0].set_exception(OSError("the weights have changed without the scheduler"))
        self._jobs[job_id] = _Job(True, blocks, moves)
        return True

    def wait_for_a_load(self, seconds: float) -> None:
        if last_moves := [
            job.moves[-1] for job in self._jobs.values() if job.is_load and job.moves
        ]:
            wait(last_moves, seconds, FIRST_COMPLETED)

    def get_finished(self) -> list[TransferResult]:
        results = []
        for number, job in [*self._jobs.items()]:
            if not all(move.done() for move in reversed(job.moves)):
                continue
            del self._jobs[number]
            if errors := [error for move in job.moves if (error := move.exception())]:
                done = "restore a prompt, which is computed instead" if job.is_load else "save"
                logger.warning("The prompt cache could not %s: %s", done, errors[0])
                results.append(TransferResult(number, False))
            else:
                size = sum(move.result() for move in job.moves)
                results.append(TransferResult(number, True, size, time.perf_counter() - job.start))
        return results

    def wait(self, job_ids: set[int]) -> None:
        """Lets the engine reuse these jobs' blocks. It waits for loads, and never for a write."""
        held = sum(block.size for job in self._jobs.values() for block in job.blocks if block.held)
        for job in filter(None, map(self._jobs.get, job_ids)):
            if job.is_load:
                wait(job.moves)
                continue
            for block in job.blocks:
                held += block.size if block.parts else 0
                block.release(keep=held <= max(_MOST_HELD_BYTES, block.size))

    def make_compute_wait(self, job_ids: set[int]) -> None:
        self.wait(job_ids)

    def shutdown(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown(cancel_futures=True)
