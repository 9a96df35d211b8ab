"""Responses that a later request may continue, in memory that all of a server's processes share."""

from __future__ import annotations

import os
import threading
from multiprocessing.managers import BaseManager
from typing import Any

from cachetools import TTLCache

MOST_BYTES, MOST_SECONDS = 256 << 20, 24 * 3600


class Store:
    """The least recently used go first."""

    def __init__(self, most_bytes: int = MOST_BYTES, seconds: float = MOST_SECONDS) -> None:
        self._entries: TTLCache[str, bytes] = TTLCache(most_bytes, seconds, getsizeof=len)
        self._lock = threading.Lock()

    def put(self, name: str, entry: bytes) -> None:
        with self._lock:
            if len(entry) <= self._entries.maxsize:
                self._entries[name] = entry

    def get(self, name: str) -> bytes | None:
        with self._lock:
            self._entries.expire()
            return self._entries.get(name)


class _Manager(BaseManager):
    """It answers only processes that hold multiprocessing's key, which children inherit."""


def _manager(pid: int) -> Any:
    return _Manager(f"\0hw-plugin-responses-{pid}-{os.stat(f'/proc/{pid}/ns/pid').st_ino}")


def share_with_children() -> None:
    """For the process that starts several API servers, any of which may get the next turn."""
    store = Store()
    _Manager.register("store", lambda: store)
    server = _manager(os.getpid()).get_server()
    threading.Thread(target=server.serve_forever, name="responses", daemon=True).start()


def of_parent() -> Store:
    _Manager.register("store")
    manager = _manager(os.getppid())
    manager.connect()
    return manager.store()
