"""A folder of entries that many processes share, with no lock on the folder and no index."""

import fcntl
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from hw_plugin.connectors.lru_files import LruFiles
from hw_plugin.features.encoder import entry

# A writer lists the folder again after writing this share of the limit.
_SLACK = 0.01
# A writer locks its file before the first byte, so a young empty one may be about to be locked.
_EMPTY_SECONDS = 60


class Store(LruFiles):
    names = (r"[0-9a-f]{64}\.(safetensors|[0-9a-f]{32}\.partial)",)

    def __init__(self, folder: Path, max_bytes: int) -> None:
        super().__init__(folder)
        self.max_bytes = max_bytes
        self._room = 0  # What may be written before the folder is listed again.

    def limit(self, used: int, incoming: int) -> int:
        return self.max_bytes - incoming

    def sweep(self, file: Path, status: os.stat_result) -> bool:
        if file.suffix != ".partial":
            return True
        if status.st_size or time.time() - status.st_mtime > _EMPTY_SECONDS:
            with suppress(OSError), file.open("r+b") as opened:
                fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)  # A writer's lock dies with it.
                file.unlink()
        return False

    def path(self, key: str) -> Path:
        return self.root / f"{key}.safetensors"

    def touch(self, key: str) -> bool:
        """Marks the entry for `key` as recently used, and returns whether it exists."""
        with suppress(OSError):  # A reader may have no right to write.
            os.utime(self.path(key))
        return os.path.isfile(self.path(key))

    def read(self, key: str) -> Tensor:
        """Returns the entry's tensor. A damaged entry raises, and is deleted to be rewritten."""
        # Not mapped: a file that someone truncates would kill the reader with SIGBUS.
        data = self.path(key).read_bytes()
        try:
            tensor = entry.decode(key, data)
        except entry.Damaged:
            with suppress(OSError):
                self.path(key).unlink()
            raise
        self.touch(key)
        return tensor

    def write(self, key: str, tensor: Tensor) -> int:
        """Writes an entry atomically, and returns how many were evicted to make room."""
        data = entry.encode(key, tensor)
        if len(data) > self.max_bytes:
            raise ValueError(f"an entry of {len(data)} bytes exceeds max_bytes={self.max_bytes}")
        self.root.mkdir(parents=True, exist_ok=True)
        evicted = self.tidy(len(data)) if len(data) > self._room else 0
        self._room -= len(data)
        partial = self.root / f"{key}.{uuid.uuid4().hex}.partial"
        try:
            with partial.open("xb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # Over NFS, a full disk shows only here.
                partial.replace(self.path(key))
        finally:
            partial.unlink(missing_ok=True)
        return evicted

    def tidy(self, incoming: int = 0) -> int:
        """Removes dead writers' files, and the least recently used entries until there is room."""
        self._room = max(incoming, int(self.max_bytes * _SLACK))
        return len(self.make_room(self._room)[1])
