"""Bounds the memory that request bodies take together. One that finds no room waits, unread."""

from __future__ import annotations

import asyncio
import io
from collections.abc import Awaitable, Callable

MOST_BYTES = 256 << 20
# A body of this size never waits, so that large ones do not hold up ordinary requests.
SMALL_BYTES = 1 << 20
SILENT_SECONDS = 60


class BadBody(ValueError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Budget:
    """The bytes that request bodies may hold together.

    One body at a time may overdraw it, or bodies that are half read would wait on each other.
    """

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._left = most_bytes
        self._overdrawing: Body | None = None
        self._released = asyncio.Event()

    async def take(self, body: Body, size: int) -> None:
        while size > self._left and self._overdrawing is not body:
            if self._overdrawing:
                self._released.clear()
                await self._released.wait()
            else:
                self._overdrawing = body
        self._left -= size

    def give_back(self, body: Body, size: int) -> None:
        self._left += size
        if self._overdrawing is body:
            self._overdrawing = None
        self._released.set()


class Body:
    """One request's body, which counts against the budget until it is released."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._taken = budget, 0
        self.data = b""

    async def read(self, next_part: Callable[[], Awaitable[bytes]], size: int, limit: int) -> None:
        """Reads into `data` until `next_part` returns b"". `size` is the announced length."""
        received = io.BytesIO()
        while max(size, received.tell()) <= limit:
            try:
                async with asyncio.timeout(SILENT_SECONDS):
                    part = await next_part()
            except TimeoutError:
                raise BadBody(408, f"No more of the body came for {SILENT_SECONDS} s.") from None
            if not part:
                self.data = received.getvalue()
                return
            if (more := received.tell() + len(part) - SMALL_BYTES - self._taken) > 0:
                await self._budget.take(self, more)
                self._taken += more
            received.write(part)
        raise BadBody(413, f"The body is over the limit of {limit >> 20} MiB.")

    def release(self) -> None:
        if self._taken:
            self._budget.give_back(self, self._taken)
        self.data, self._taken = b"", 0
