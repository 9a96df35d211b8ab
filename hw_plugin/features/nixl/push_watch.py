"""Finds the pushes that a decoder would wait for in vain. vLLM would wait for ever.

A timeout would not be safe: a prefiller that is only slow would then write into blocks that
another request has been given. A refused connection shows that it will write nothing, and a live
one is asked (see withdrawal.py and expiry.py).
"""

import socket
import time
from collections.abc import Iterable
from typing import Any

from hw_plugin.config import settings

# How long a push may be awaited before its sender is looked for, and between looks.
PATIENCE = 2.0
_CONNECT_SECONDS = 0.1


def _is_dead(address: tuple[str, int]) -> bool:
    try:
        socket.create_connection(address, _CONNECT_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _sender(registration: dict[str, Any]) -> tuple[str, int]:
    return registration["remote_host"], registration["remote_port"]


class PushWatch:
    def __init__(self, connector: Any) -> None:
        self._connector = connector
        self._registrations: dict[str, dict[str, Any]] = {}
        self._aborted: set[str] = set()
        self._last_look = 0.0
        self._can_ask = settings.hijack_is_on("nixl_push")

    def awaiting(self, metadata: object) -> None:
        if not self._registrations:
            self._last_look = time.monotonic()
        self._registrations |= getattr(metadata, "push_registrations", None) or {}

    def after_step(self, arrived: Iterable[str], finished: set[str]) -> None:
        for request in arrived:
            self._registrations.pop(request, None)
        self._aborted = self._registrations.keys() & (self._aborted | finished)
        if self._registrations and time.monotonic() - self._last_look >= PATIENCE:
            self._look(self._connector.connector_worker)
            self._last_look = time.monotonic()

    def _look(self, worker: Any) -> None:
        from hw_plugin.features.nixl import withdrawal  # It imports NIXL.

        dead = set(filter(_is_dead, set(map(_sender, self._registrations.values()))))
        for request, registration in list(self._registrations.items()):
            if _sender(registration) in dead:
                del self._registrations[request]
                # Where the connector reports its own failures. The next step collects them.
                worker._failed_recv_reqs.put(request)
            elif not self._can_ask:
                continue
            elif request in self._aborted:
                withdrawal.ask(worker, registration, {"withdrawn": request})
            else:
                worker.leases().ask(registration)
