"""Responses that a later request may continue, in memory that all of a server's processes share."""

import functools
import os
import secrets
import threading
from multiprocessing.managers import BaseManager
from typing import Any

from cachetools import TTLCache

MOST_BYTES, MOST_SECONDS = 256 << 20, 24 * 3600
_ADDRESS = "_HW_PLUGIN_RESPONSES"


class Store:
    """A cache bounded by bytes and by age, which evicts the least recently used entry first."""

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
            if entry := self._entries.get(name):
                self._entries[name] = entry  # Its age counts from its last use.
            return entry


class _Manager(BaseManager):
    """Shares the store with processes that hold multiprocessing's key, which children inherit."""


def share_with_children() -> None:
    """Serves one store to all child API servers, since any of them may get the next turn."""
    if _ADDRESS not in os.environ:
        store, os.environ[_ADDRESS] = Store(), f"hw-plugin-responses-{secrets.token_hex(8)}"
        _Manager.register("store", lambda: store)
        server = _Manager(f"\0{os.environ[_ADDRESS]}").get_server()
        threading.Thread(target=server.serve_forever, name="responses", daemon=True).start()


@functools.cache
def store() -> Store:
    if _ADDRESS not in os.environ:
        return Store()
    _Manager.register("store")
    manager: Any = _Manager(f"\0{os.environ[_ADDRESS]}")
    manager.connect()
    return manager.store()
