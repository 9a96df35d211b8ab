"""What `hw-plugin proxy` and `hw-plugin serve` share: access, limits, and passing bytes on."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from hw_plugin.api import access
from hw_plugin.features.input_checks import body_limits
from hw_plugin.features.input_checks.body_budget import BadBody, Body, Budget

from . import backlog

# For aiohttp's server: a client that leaves cancels its request, and a body is passed on as it is.
OPTIONS: dict[str, Any] = {
    "handler_cancellation": True,
    "auto_decompress": False,
    "access_log": None,
}
_CONNECT_SECONDS = _HEALTH_SECONDS = 5
# A client that takes no more of its reply for this long is disconnected.
_STALLED_SECONDS = 600
_BODY = web.RequestKey("body", Body)
# These describe one connection, not the message.
_PER_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("proxy-authenticate", "proxy-authorization", "host", "expect"),
}
# The gateway alone decides which web pages may call it.
_OF_ORIGINS = {"origin", "access-control-allow-origin", "access-control-allow-credentials"}


def _end_to_end(headers: Any) -> list[tuple[str, str]]:
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    dropped = _PER_HOP | _OF_ORIGINS | named
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


def error_body(status: int, message: str) -> dict[str, object]:
    return {"error": {"message": message, "type": "ProxyError", "param": None, "code": status}}


def error(status: int, message: str) -> web.Response:
    return web.json_response(error_body(status, message), status=status)


def is_upload(request: web.Request) -> bool:
    return request.content_type.startswith("multipart/")


def body_of(request: web.Request) -> bytes:
    """Returns the body, which is kept only until `send_on` has delivered it."""
    return request[_BODY].data


class Gate:
    """Admits a request by its key and its origin, and reads its body within the limits."""

    def __init__(self, keys: access.Keys, origins: access.Origins, max_body: int) -> None:
        self._keys, self._origins, self._max_body = keys, origins, max_body
        self._budget = Budget()

    def denial(self, request: web.Request) -> access.Denial | None:
        asked = request.method, request.headers
        return self._origins.denial(*asked) or self._keys.denial(*asked)

    def application(self, health: Handler) -> web.Application:
        made = web.Application(middlewares=[self._admit])
        made.on_response_prepare.append(self._allow_origin)
        for path in access.OPEN_PATHS:
            made.router.add_route("*", path, health)
        return made

    async def _allow_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        if (origin := request.headers.get("Origin")) and self._origins.lists(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers.add("Vary", "Origin")

    def _preflight(self, request: web.Request) -> web.Response:
        if not self._origins.lists(request.headers["Origin"]):
            return error(403, "That origin is not in --allowed-origins.")
        asked = request.headers.get("Access-Control-Request-Headers", "*")
        allowed = {"Access-Control-Allow-Methods": "*", "Access-Control-Allow-Headers": asked}
        return web.Response(headers=allowed)

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if access.is_preflight(request.method, request.headers):
            return self._preflight(request)
        if request.path in access.OPEN_PATHS:
            return await handler(request)
        if denial := self.denial(request):
            return error(*denial)
        body = request[_BODY] = Body(self._budget)
        try:
            await body.read(request.content.readany, request.content_length or 0, self._max_body)
            if not is_upload(request):
                body_limits.check_values(body.data)
            return await handler(request)
        except BadBody as bad:
            return error(bad.status, str(bad))
        finally:
            body.release()


def session(connector: Callable[..., aiohttp.BaseConnector]) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # A kept connection may be closed under a request, which cannot safely be sent twice.
        connector=connector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


async def healthy(client: aiohttp.ClientSession, url: str) -> bool:
    try:
        async with asyncio.timeout(_HEALTH_SECONDS), client.get(f"{url}/health") as reply:
            return reply.ok
    except (aiohttp.ClientError, TimeoutError):
        return False


async def send_on(
    client: aiohttp.ClientSession, request: web.Request, backend: str
) -> aiohttp.ClientResponse:
    reply = await client.request(
        request.method,
        URL(backend + request.rel_url.raw_path_qs, encoded=True),
        headers=_end_to_end(request.headers),
        data=body_of(request) or None,
        allow_redirects=False,
    )
    request[_BODY].release()
    return reply


def response_like(reply: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = _end_to_end(reply.headers)
    return web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)


async def relay(
    request: web.Request,
    chunks: AsyncIterable[bytes],
    response: web.StreamResponse,
    last_words: Callable[[web.StreamResponse], Awaitable[None]] | None = None,
) -> web.StreamResponse:
    """Streams `chunks` to `response`, begun or not. Calls `last_words` if the source fails."""
    try:
        await response.prepare(request)
        async with backlog.read_ahead(chunks) as pieces:
            async for piece in pieces:
                async with asyncio.timeout(_STALLED_SECONDS):
                    await response.write(piece)
    except TimeoutError:
        if request.transport:
            request.transport.abort()
    except (aiohttp.ClientError, OSError) as cause:
        if last_words and not isinstance(cause, ConnectionResetError):
            await last_words(response)
        # Ending the reply in good order would pass half an answer off as whole.
        if request.transport:
            request.transport.close()
    return response
