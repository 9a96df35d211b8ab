"""Keeps a stream of events from falling silent while a prompt is computed or a model loads."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_COMMENT = b": keep-alive\n\n"
# Anthropic's protocol has an event for this.
_PING = b'event: ping\ndata: {"type": "ping"}\n\n'


class Timer:
    """Writes the route's keep-alive after each silence of `seconds`, from `start` to `stop`."""

    def __init__(self, path: str, seconds: float) -> None:
        self._filler = _PING if path.endswith("/v1/messages") else _COMMENT
        self._seconds, self.silent_since = seconds, 0.0
        self._task: asyncio.Task[None] | None = None

    async def _fill_silences(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            await asyncio.sleep(self.silent_since + self._seconds - time.monotonic())
            if time.monotonic() >= self.silent_since + self._seconds:
                self.silent_since = time.monotonic()
                await write(self._filler)

    def start(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        self.silent_since = time.monotonic()
        self._task = asyncio.create_task(self._fill_silences(write))

    def stop(self) -> None:
        if self._task:
            self._task.cancel()


class _Stream:
    def __init__(self, send: Send, path: str, seconds: float) -> None:
        self._send, self._is_between_events = send, True
        self.timer = Timer(path, seconds)

    async def _fill(self, filler: bytes) -> None:
        if self._is_between_events:
            await self._send({"type": "http.response.body", "body": filler, "more_body": True})

    async def send(self, message: Message) -> None:
        self.timer.silent_since = time.monotonic()
        if body := message.get("body"):
            self._is_between_events = body[-2:] == b"\n\n"
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.timer.stop()
        await self._send(message)
        if message["type"] == "http.response.start":
            kind = Headers(raw=message.get("headers", [])).get("content-type", "")
            if kind.startswith("text/event-stream"):
                self.timer.start(self._fill)


class KeepAlive:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._seconds: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._seconds is None:
            # Taken from vLLM, or two of its routes would send each keep-alive twice.
            flags = scope["app"].state.args
            self._seconds = getattr(flags, "sse_keep_alive_interval", 0)
            flags.sse_keep_alive_interval = 0
        if scope["type"] != "http" or not self._seconds:
            return await self._app(scope, receive, send)
        stream = _Stream(send, scope["path"], self._seconds)
        try:
            await self._app(scope, receive, stream.send)
        finally:
            stream.timer.stop()
