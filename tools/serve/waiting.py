"""Keeps a client that streams from timing out while its model loads."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from hw_plugin.features.long_waits import keep_alive

from .. import gateway

SECONDS = 10


class Stream:
    """A reply that starts only after a long wait, so that an earlier error keeps its status."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response: web.StreamResponse | None = None

    async def _fill(self) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(SECONDS)
                if self.response is None:
                    self.response = web.StreamResponse(
                        headers={"Content-Type": "text/event-stream"}
                    )
                    await self.response.prepare(self._request)
                await self.response.write(keep_alive.filler_for(self._request.path))

    @asynccontextmanager
    async def kept_alive(self, streams: bool) -> AsyncIterator[None]:
        task = asyncio.create_task(self._fill()) if streams else None
        try:
            yield
        finally:
            if task:
                task.cancel()

    async def write_error(self, response: web.StreamResponse, status: int, message: str) -> None:
        """Writes an error to an event stream, which OpenAI's and Anthropic's clients raise."""
        if response.content_type == "text/event-stream":
            event = json.dumps({"type": "error"} | gateway.error_body(status, message))
            with suppress(ConnectionError):
                await response.write(f"\n\nevent: error\ndata: {event}\n\n".encode())

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        if self.response is None:
            return gateway.error(status, message)
        await self.write_error(self.response, status, message)
        return self.response
