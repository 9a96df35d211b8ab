"""A folder of files with a cap on its size, for the encoder store and the prompt cache.

A file's time of modification is when it was last used, so the processes that share a folder need no
index.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import ClassVar


class LruFiles(ABC):
    # A pattern for each level of a file's path. Nothing else in the folder is counted or deleted.
    names: ClassVar[tuple[str, ...]]

    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def limit(self, used: int, incoming: int) -> float:
        """Returns how many of the `used` bytes may stay, when `incoming` more are to be written."""

    @abstractmethod
    def sweep(self, file: Path, status: os.stat_result) -> bool:
        """Deletes a file whose writer has died. Returns whether the file counts as an entry."""

    def _entries(self, folder: Path, level: int = 0) -> Iterator[tuple[int, int, Path]]:
        for path in folder.iterdir():
            if re.fullmatch(self.names[level], path.name):
                with suppress(FileNotFoundError, NotADirectoryError):
                    if level + 1 < len(self.names):
                        yield from self._entries(path, level + 1)
                    elif self.sweep(path, status := path.stat()):
                        yield status.st_mtime_ns, status.st_size, path

    def make_room(self, incoming: int) -> tuple[int, list[Path]]:
        """Deletes the least recently used entries. Returns the bytes left and the paths deleted."""
        entries, evicted = sorted(self._entries(self.root)), []
        used = sum(size for _, size, _ in entries)
        limit = self.limit(used, incoming)
        for _, size, path in entries:
            if used <= limit:
                break
            path.unlink(missing_ok=True)
            used -= size
            evicted.append(path)
        return used, evicted
