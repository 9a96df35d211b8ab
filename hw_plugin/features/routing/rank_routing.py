"""The data-parallel rank that an HTTP call asks for, and the ranks that serve it."""

import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

HEADER = b"x-data-parallel-rank"
# A stream may speak before its request reaches an engine, but never this much.
_MOST_HELD = 16

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]


@dataclass
class Call:
    rank: int | None
    served_by: set[int] = field(default_factory=set)


# Every task that a route starts inherits it, so no route needs to know.
current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)


def out_of_range(count: int) -> str:
    return f"The data-parallel rank must be a whole number from 0 to {count - 1}, in [0, {count})."


def parse(values: list[bytes], count: int) -> int | None:
    """Returns the rank that the headers name, or None. Raises ValueError for a bad one."""
    distinct = {value.strip() for value in values}
    if not distinct:
        return None
    text = distinct.pop()
    if distinct or not text.isdigit() or len(text) > 9 or int(text) >= count:
        raise ValueError(f"Bad X-data-parallel-rank. {out_of_range(count)}")
    return int(text)


class _Reply:
    """Adds the rank's header to a reply.

    A stream sends its headers before its request has a rank, so they are held back until it has.
    """

    def __init__(self, send: Send, call: Call, known: int | None) -> None:
        self._send, self._call, self._known = send, call, known
        self._held: list[Message] = []

    async def __call__(self, message: Message) -> None:
        ranks = self._call.served_by
        if message["type"] == "http.response.start":
            streamed = b"event-stream" in dict(message.get("headers", ())).get(b"content-type", b"")
            if streamed and self._known is not None:
                ranks = {self._known}
            ready = not streamed or self._known is not None
        elif self._held:
            ready = bool(ranks) or not message.get("more_body") or len(self._held) > _MOST_HELD
        else:
            return await self._send(message)
        self._held.append(message)
        if ready:
            (start, *rest), self._held = self._held, []
            if ranks:
                named = HEADER, ",".join(map(str, sorted(ranks))).encode()
                start = start | {"headers": [*start.get("headers", ()), named]}
            for held in (start, *rest):
                await self._send(held)


class RankMiddleware:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        engine = scope.get("method") == "POST" and getattr(
            scope["app"].state, "engine_client", None
        )
        if not engine:
            return await self._app(scope, receive, send)
        count = len(engine.engine_core.core_engines)
        try:
            call = Call(parse([value for name, value in scope["headers"] if name == HEADER], count))
        except ValueError as error:
            problem = {"message": str(error), "type": "BadRequestError", "param": None, "code": 400}
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 400, "headers": headers})
            body = json.dumps({"error": problem}).encode()
            return await send({"type": "http.response.body", "body": body})
        token = current_call.set(call)
        try:
            await self._app(scope, receive, _Reply(send, call, 0 if count == 1 else call.rank))
        finally:
            current_call.reset(token)
