"""What `hw-plugin proxy` and `hw-plugin serve` share: the key, the limits, and passing bytes on."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from hw_plugin.api import access, body_limits

_CONNECT_SECONDS = _HEALTH_SECONDS = 5
# These describe one connection, not the message.
_PER_HOP = {
    *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"),
    *("proxy-authenticate", "proxy-authorization", "host", "expect"),
}


def _end_to_end(headers: Any) -> list[tuple[str, str]]:
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    return [
        (name, value) for name, value in headers.items() if name.lower() not in _PER_HOP | named
    ]


def error_body(status: int, message: str) -> dict[str, object]:
    return {"error": {"message": message, "type": "ProxyError", "param": None, "code": status}}


def error(status: int, message: str) -> web.Response:
    return web.json_response(error_body(status, message), status=status)


class Keys:
    def __init__(self, given: Sequence[str] | None) -> None:
        keys = filter(None, given or [os.environ.get("VLLM_API_KEY", "")])
        self._keys = [key.encode(errors="surrogateescape") for key in keys]

    def __bool__(self) -> bool:
        return bool(self._keys)

    def admit(self, request: web.Request) -> bool:
        scheme, _, text = request.headers.get("Authorization", "").partition(" ")
        given = text.encode(errors="surrogateescape")
        matches = [secrets.compare_digest(given, key) for key in self._keys]
        return not self._keys or (scheme.lower() == "bearer" and any(matches))


def is_upload(request: web.Request) -> bool:
    return request.content_type.startswith("multipart/")


def _guard(keys: Keys, max_body: int) -> Middleware:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path in access.OPEN_PATHS:
            return await handler(request)
        is_preflight = access.is_preflight(request.method, request.headers)
        if not (keys.admit(request) or (is_preflight and not request.body_exists)):
            return error(401, "The API key is missing or wrong.")
        too_large = f"The body is over the proxy's limit of {max_body >> 20} MiB."
        if (request.content_length or 0) > max_body:
            return error(413, too_large)
        try:
            body = await request.read()
            if not is_upload(request):
                body_limits.check_values(body)
        except web.HTTPRequestEntityTooLarge:
            return error(413, too_large)
        except body_limits.BadBody as bad:
            return error(bad.status, str(bad))
        return await handler(request)

    return guard


def application(keys: Keys, max_body: int, health: Handler) -> web.Application:
    made = web.Application(client_max_size=max_body, middlewares=[_guard(keys, max_body)])
    for path in access.OPEN_PATHS:
        made.router.add_route("*", path, health)
    return made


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
    return await client.request(
        request.method,
        URL(backend + request.rel_url.raw_path_qs, encoded=True),
        headers=_end_to_end(request.headers),
        data=await request.read() or None,
        allow_redirects=False,
    )


def response_like(reply: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = _end_to_end(reply.headers)
    return web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)


async def relay(
    request: web.Request,
    chunks: AsyncIterable[bytes],
    response: web.StreamResponse,
    last_words: Callable[[web.StreamResponse], Awaitable[None]] | None = None,
) -> web.StreamResponse:
    """`response` may have begun already. `last_words` may add to it if it is cut short."""
    try:
        await response.prepare(request)
        async for chunk in chunks:
            await response.write(chunk)
    except (aiohttp.ClientError, ConnectionError) as cause:
        if last_words and not isinstance(cause, ConnectionResetError):
            await last_words(response)
        # Ending the reply in good order would pass half an answer off as whole.
        if request.transport:
            request.transport.close()
    return response
