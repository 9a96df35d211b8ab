"""Keeps a stream of events from falling silent while a long prompt is computed."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_COMMENT = b": keep-alive\n\n"
# Anthropic's protocol has an event for this.
_PING = b'event: ping\ndata: {"type": "ping"}\n\n'


def filler_for(path: str) -> bytes:
    return _PING if path.endswith("/v1/messages") else _COMMENT


class _Stream:
    def __init__(self, send: Send, filler: bytes, seconds: float) -> None:
        self._send, self._filler, self._seconds = send, filler, seconds
        self._last, self._is_between_events = 0.0, True
        self._task: asyncio.Task[None] | None = None

    async def _fill_silences(self) -> None:
        while True:
            await asyncio.sleep(self._last + self._seconds - time.monotonic())
            if time.monotonic() >= self._last + self._seconds:
                self._last = time.monotonic()
                if self._is_between_events:
                    body = {"type": "http.response.body", "body": self._filler, "more_body": True}
                    await self._send(body)

    async def send(self, message: Message) -> None:
        self._last = time.monotonic()
        if body := message.get("body"):
            self._is_between_events = body[-2:] == b"\n\n"
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.end()
        await self._send(message)
        if message["type"] == "http.response.start":
            kind = Headers(raw=message.get("headers", [])).get("content-type", "")
            if kind.startswith("text/event-stream"):
                self._task = asyncio.create_task(self._fill_silences())

    def end(self) -> None:
        if self._task:
            self._task.cancel()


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
        stream = _Stream(send, filler_for(scope["path"]), self._seconds)
        try:
            await self._app(scope, receive, stream.send)
        finally:
            stream.end()
