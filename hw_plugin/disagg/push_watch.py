"""Fails a decoder's wait for a push from a prefiller that has died. vLLM would wait for ever.

A timeout would not be safe: a prefiller that is only slow would then write into blocks that
another request has been given. A refused connection shows that it will write nothing.
"""

import socket
import time
from collections.abc import Iterable
from typing import Any

# How long a push may be awaited before its sender is looked for, and between looks.
PATIENCE = 2.0
_CONNECT_SECONDS = 0.1


def _is_dead(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, _CONNECT_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


class PushWatch:
    def __init__(self) -> None:
        self._senders: dict[str, tuple[str, int]] = {}
        self._last_look = 0.0

    def awaiting(self, metadata: Any) -> None:
        if not self._senders:
            self._last_look = time.monotonic()
        for request, peer in (getattr(metadata, "push_registrations", None) or {}).items():
            self._senders[request] = peer["remote_host"], peer["remote_port"]

    def arrived(self, requests: Iterable[str]) -> None:
        for request in requests:
            self._senders.pop(request, None)

    def orphans(self) -> list[str]:
        """Each is reported once."""
        if not self._senders or time.monotonic() - self._last_look < PATIENCE:
            return []
        dead = {address for address in set(self._senders.values()) if _is_dead(address)}
        self._last_look = time.monotonic()
        found = [request for request, address in self._senders.items() if address in dead]
        self.arrived(found)
        return found
