"""Makes a failed read from LMCache's disk a miss."""

import os
from typing import Any

from lmcache.inprocess.v1.storage_backend.local_disk_backend import LocalDiskBackend


def check_whole(backend: LocalDiskBackend, key: object, path: str, size: int) -> None:
    """Raises OSError for a missing or short file, where LMCache would return stale bytes."""
    if not os.path.isfile(path) or os.path.getsize(path) < size:
        backend.dict.pop(key, None)
        raise OSError(f"{path} is missing or cut short")


def all_or_none(backend: LocalDiskBackend, buffers: list[Any], wanted: int) -> list[Any]:
    """Returns the buffers if all are there, or else frees them and the lock and returns [].

    Out of memory to read into, LMCache returns unread buffers, and keeps its lock for ever.
    """
    if len(buffers) == wanted:
        return buffers
    backend.disk_lock.release()
    for buffer in buffers:
        buffer.unpin()
        buffer.ref_count_down()
    return []
