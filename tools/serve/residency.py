"""Decides which models are loaded: starts one for its first request, and unloads others."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hw_plugin.features import draining
from hw_plugin.host import Host, claims

from .catalogue import Model
from .process import POLL_SECONDS, Failure, Server

logger = logging.getLogger(__name__)

# After waiting this long for a busy model's memory, a model makes that one's new requests wait.
_PATIENCE_SECONDS = 10


class Residency:
    def __init__(self, budget: int | None, idle_seconds: float) -> None:
        self._budget, self._idle_seconds = budget, idle_seconds
        self._servers: dict[str, Server] = {}
        self._admitting = asyncio.Lock()
        self._is_closed = False

    def _running(self) -> list[Server]:
        return [server for server in self._servers.values() if not server.life.done()]

    def loaded(self) -> dict[str, Server]:
        return {each.model.name: each for each in self._running() if each.is_ready}

    @asynccontextmanager
    async def using(self, model: Model) -> AsyncIterator[Server]:
        """Yields the model's server, loading it if needed, and keeps it loaded for the block."""
        while (server := self._servers.get(model.name)) and not server.life.done():
            if not server.is_leaving and server.is_sound():
                break
            await asyncio.wait([server.life])
        else:
            if self._is_closed:
                raise Failure(draining.REFUSED)
            server = Server(model, self._budget, self._admit)
            self._servers[model.name] = server
        server.users += 1
        try:
            await server.wait_until_ready()
            yield server
        finally:
            server.users -= 1
            server.last_used = time.monotonic()

    def _has_room(self, size: int, others: list[Server]) -> bool:
        if self._budget and size + sum(each.bytes for each in others) > self._budget:
            return False
        coming = sum(each.bytes for each in others if not each.is_ready)
        return size + coming <= Host().memory(claims.unused("")).free

    def _put_away(self, server: Server, why: str) -> None:
        """Marks a server to be unloaded once it has answered its current requests."""
        logger.info("Putting %s away %s.", server.model.name, why)
        server.is_leaving = True

    async def _admit(self, server: Server, size: int) -> None:
        """Waits for `size` bytes, unloading other models to free them.

        If none is left, the model is admitted, and its own server reports if it cannot fit.
        """
        async with self._admitting:
            start = time.monotonic()
            while others := [each for each in self._running() if each.bytes]:
                if self._has_room(size, others):
                    break
                if self._is_closed:
                    raise Failure("the server is shutting down.")
                ready = sorted((x for x in others if x.is_ready), key=lambda x: x.last_used)
                idle = [each for each in ready if not each.users]
                is_overdue = time.monotonic() - start > _PATIENCE_SECONDS
                chosen = idle or (ready if is_overdue else [])
                is_room_coming = any(x.is_leaving and not (x.users and idle) for x in others)
                if chosen and not is_room_coming:
                    self._put_away(chosen[0], f"to make room for {server.model.name}")
                await asyncio.sleep(5 * POLL_SECONDS)
            server.bytes = size

    async def put_idle_ones_away(self) -> None:
        while True:
            await asyncio.sleep(min(1, self._idle_seconds))
            for server in self.loaded().values():
                is_idle = time.monotonic() - server.last_used >= self._idle_seconds
                if is_idle and not (server.users or server.is_leaving):
                    self._put_away(server, "since it is idle")

    async def close(self) -> None:
        self._is_closed = True
        for server in self._running():
            server.is_leaving = True
        await asyncio.gather(*(server.life for server in self._running()))
