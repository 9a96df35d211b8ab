"""The proxy's routes: its own health, and everything else passed through as it is."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any

import aiohttp
from aiohttp import web
from yarl import URL

from hw_plugin.api import access, body_limits

from . import media
from .encoders import Encoders, healthy

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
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


def _error(status: int, message: str) -> web.Response:
    error = {"message": message, "type": "ProxyError", "param": None, "code": status}
    return web.json_response({"error": error}, status=status)


class Proxy:
    def __init__(
        self, encoders: list[str], backends: list[str], max_body: int, keys: Sequence[str] = ()
    ) -> None:
        self._keys = [key.encode(errors="surrogateescape") for key in keys]
        self._encoder_urls, self._max_body = list(dict.fromkeys(encoders)), max_body
        # Requests in flight on each, with the one chosen longest ago first.
        self._load = dict.fromkeys(backends, 0)

    def application(self) -> web.Application:
        application = web.Application(client_max_size=self._max_body)
        application.cleanup_ctx.append(self._connections)
        for path in access.OPEN_PATHS:
            application.router.add_route("*", path, self._health)
        application.router.add_route("*", "/{path:.*}", self._handle)
        return application

    async def _connections(self, application: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            # A kept connection may be closed under a request, which cannot safely be sent twice.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
        ) as self._session:
            self._encoders = Encoders(self._encoder_urls, self._session)
            yield

    def _admits(self, request: web.Request) -> bool:
        scheme, _, text = request.headers.get("Authorization", "").partition(" ")
        given = text.encode(errors="surrogateescape")
        matches = [secrets.compare_digest(given, key) for key in self._keys]
        return not self._keys or (scheme.lower() == "bearer" and any(matches))

    async def _health(self, request: web.Request) -> web.Response:
        urls = [*self._encoder_urls, *self._load]
        answers = await asyncio.gather(*(healthy(self._session, url) for url in urls))
        up = dict(zip(urls, answers, strict=True))
        backends = {url: up[url] for url in self._load}
        report = {"encoders": {url: up[url] for url in self._encoder_urls}, "backends": backends}
        status = 200 if any(backends.values()) else 503
        return web.json_response(report if self._admits(request) else {}, status=status)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        is_preflight = access.is_preflight(request.method, request.headers)
        if not (self._admits(request) or (is_preflight and not request.body_exists)):
            return _error(401, "The API key is missing or wrong.")
        too_large = f"The body is over the proxy's limit of {self._max_body >> 20} MiB."
        if (request.content_length or 0) > self._max_body:
            return _error(413, too_large)
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return _error(413, too_large)
        is_upload = request.content_type.startswith("multipart/")
        try:
            if not is_upload:
                body_limits.check_values(body)
        except body_limits.BadBody as error:
            return _error(error.status, str(error))
        # Counting tokens, and the like, needs no embeddings.
        if (
            request.method == "POST"
            and not is_upload
            and not request.path.endswith(("/tokenize", "/render"))
        ):
            key = request.headers.get("Authorization")
            headers = {"Authorization": key} if key else {}
            items = media.encoder_requests(body)
            await asyncio.gather(*(self._encoders.encode(item, headers) for item in items))
        for backend in sorted(self._load, key=self._load.__getitem__):
            self._load[backend] = self._load.pop(backend) + 1
            try:
                return await self._forward(request, body, backend)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                logger.warning("The backend %s does not answer: %s", backend, error)
            except aiohttp.ClientError as error:
                logger.warning("The backend %s failed: %r", backend, error)
                return _error(502, "The backend dropped the request.")
            finally:
                self._load[backend] -= 1
        return _error(502, "No backend answers.")

    async def _forward(self, request: web.Request, body: bytes, backend: str) -> web.StreamResponse:
        async with self._session.request(
            request.method,
            URL(backend + request.rel_url.raw_path_qs, encoded=True),
            headers=_end_to_end(request.headers),
            data=body or None,
            allow_redirects=False,
        ) as reply:
            headers = _end_to_end(reply.headers)
            response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)
            try:
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
            except (aiohttp.ClientError, ConnectionError):
                # Ending the reply in good order would pass half an answer off as whole.
                if request.transport:
                    request.transport.close()
            return response
