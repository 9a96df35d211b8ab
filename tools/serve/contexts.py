"""Finds the contexts of models that have not been loaded, for `/v1/models`."""

import asyncio
import time
from contextlib import suppress

from . import child, process
from .catalogue import Model

# The lists that are asked for in this time wait for the answer. Later ones have what is known.
_PATIENCE_SECONDS = 20


class Contexts:
    """Reads the models' context lengths once, in a child process, when first asked."""

    def __init__(self, models: list[Model], budget: int | None) -> None:
        self._models, self._budget = models, budget
        self._lengths: dict[str, int | None] = {}
        self._reading: asyncio.Task[None] | None = None
        self._deadline = 0.0

    async def _read(self) -> None:
        models = [model for model in self._models if not model.loads]
        reader, connection = await process.fork(child.describe, models, self._budget)
        try:
            with connection, suppress(EOFError):
                while True:
                    if connection.poll():
                        self._lengths.update([connection.recv()])
                    await asyncio.sleep(process.POLL_SECONDS)
        finally:
            reader.kill()

    async def lengths(self) -> dict[str, int | None]:
        if not self._reading:
            self._reading = asyncio.create_task(self._read())
            self._deadline = time.monotonic() + _PATIENCE_SECONDS
        await asyncio.wait([self._reading], timeout=max(self._deadline - time.monotonic(), 0))
        return self._lengths

    async def close(self) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.wait([self._reading])
