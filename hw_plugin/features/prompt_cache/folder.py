"""The prompt cache's folder: what its files are called, and which go when it is full.

Every server that shares the folder counts its bytes in one file, under a lock on that file. The
count can only be too high, and is put right whenever it would pass the cap.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from blake3 import blake3

from hw_plugin.connectors.lru_files import LruFiles

MOST_BY_DEFAULT = 64 << 30
# Making room lists every file, so it frees this share of the cap beyond what it needs.
_HEADROOM = 0.1
# By then a file that is still temporary has lost its server.
_ABANDONED_SECONDS = 3600
_COUNT = "hw-plugin-bytes"


@dataclass(frozen=True)
class Names:
    """The paths of one engine's entries. `identities` has one item for each of its ranks."""

    root: Path
    identities: Sequence[str] = ()

    @cached_property
    def folder(self) -> Path:
        return self.root / blake3(" ".join(self.identities).encode()).hexdigest(16)

    def entry(self, key: bytes, rank: int) -> Path:
        return self.folder / f"{key.hex()}-{rank}.kv"

    def of_every_rank(self, key: bytes) -> list[Path]:
        return [self.entry(key, rank) for rank in range(len(self.identities))]


def temporary(entry: Path, job: str) -> Path:
    return entry.with_suffix(f".{job}.tmp")


class Folder(LruFiles):
    names = r"[0-9a-f]{32}", r"[0-9a-f]+-\d+\.(kv|[0-9a-f]+\.tmp)"

    def __init__(self, root: Path, cap: int | None) -> None:
        super().__init__(root)
        self._cap = cap

    def cap(self, used: int) -> int:
        """Returns the size limit: by default, half of `used` plus free space, up to 64 GiB."""
        return self._cap or min(MOST_BY_DEFAULT, (used + shutil.disk_usage(self.root).free) // 2)

    def limit(self, used: int, incoming: int) -> float:
        cap = self.cap(used)
        return cap * (1 - _HEADROOM) - incoming if used + incoming > cap >= incoming else cap

    def sweep(self, file: Path, status: os.stat_result) -> bool:
        if is_dead := file.suffix == ".tmp" and time.time() - status.st_ctime > _ABANDONED_SECONDS:
            file.unlink()
        return not is_dead

    @contextmanager
    def _count(self) -> Iterator[int]:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.root / _COUNT, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def create(self, path: Path, size: int) -> int:
        """Returns the descriptor of a new file of that size, which it has made room for."""
        with self._count() as count:
            text = os.pread(count, 20, 0).strip()
            used = int(text) if text.isdigit() else None
            if used is None or used + size > self.cap(used):
                used, evicted = self.make_room(size)
                for model in {file.parent for file in evicted}:
                    with suppress(OSError):  # It is not empty.
                        model.rmdir()
            if size > self.cap(used):
                raise OSError(f"an entry of {size:,} bytes is more than the cache may hold")
            os.pwrite(count, f"{used + size:19}\n".encode(), 0)
            path.parent.mkdir(0o700, exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                os.ftruncate(descriptor, size)  # So that another server's count includes it.
            except OSError:
                os.close(descriptor)
                raise
            return descriptor
