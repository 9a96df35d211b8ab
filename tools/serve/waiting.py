"""Keeps a client that streams from timing out while its model loads."""

import json
from contextlib import suppress

from aiohttp import web

from hw_plugin.features.long_waits import KEEP_ALIVE_SECONDS, keep_alive

from .. import gateway


class Stream:
    """A reply that starts only after a long wait, so that an earlier error keeps its status."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.response: web.StreamResponse | None = None
        self.timer = keep_alive.Timer(request.path, KEEP_ALIVE_SECONDS)

    async def fill(self, filler: bytes) -> None:
        with suppress(ConnectionError):
            if self.response is None:
                self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
                await self.response.prepare(self._request)
            await self.response.write(filler)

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
