"""The proxy's routes: its own health, and everything else passed through as it is."""

import asyncio
import logging
from collections.abc import AsyncIterator

import aiohttp
from aiohttp import web

from hw_plugin.api.access import KEY_HEADERS

from .. import gateway
from ..gateway import Gate, error, healthy
from . import media
from .encoders import Encoders

logger = logging.getLogger(__name__)


class Proxy:
    def __init__(self, encoders: list[str], backends: list[str], gate: Gate) -> None:
        self._encoder_urls, self._gate = [*dict.fromkeys(encoders)], gate
        # Requests in flight on each, with the one chosen longest ago first.
        self._load = dict.fromkeys(backends, 0)

    def application(self) -> web.Application:
        application = self._gate.application(self._health)
        application.cleanup_ctx.append(self._connections)
        application.router.add_route("*", "/{path:.*}", self._handle)
        return application

    async def _connections(self, application: web.Application) -> AsyncIterator[None]:
        async with gateway.session(aiohttp.TCPConnector) as self._session:
            self._encoders = Encoders(self._encoder_urls, self._session)
            yield

    async def _health(self, request: web.Request) -> web.Response:
        urls = [*self._encoder_urls, *self._load]
        answers = await asyncio.gather(*(healthy(self._session, url) for url in urls))
        up = dict(zip(urls, answers, strict=True))
        backends = {url: up[url] for url in self._load}
        report = {"encoders": {url: up[url] for url in self._encoder_urls}, "backends": backends}
        status = 200 if any(backends.values()) else 503
        return web.json_response({} if self._gate.denial(request) else report, status=status)

    async def _encode(self, request: web.Request) -> None:
        headers = {name: request.headers[name] for name in KEY_HEADERS if name in request.headers}
        items = media.encoder_requests(gateway.body_of(request))
        await asyncio.gather(*(self._encoders.encode(item, headers) for item in items))

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        # Counting tokens, and the like, needs no embeddings.
        if (
            request.method == "POST"
            and not gateway.is_upload(request)
            and not request.path.endswith(("/tokenize", "/render"))
        ):
            await self._encode(request)
        for backend in sorted(self._load, key=self._load.__getitem__):
            self._load[backend] = self._load.pop(backend) + 1
            try:
                async with await gateway.send_on(self._session, request, backend) as reply:
                    response = gateway.response_like(reply)
                    return await gateway.relay(request, reply.content.iter_any(), response)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as cause:
                logger.warning("The backend %s does not answer: %s", backend, cause)
            except aiohttp.ClientError as cause:
                logger.warning("The backend %s failed: %r", backend, cause)
                return error(502, "The backend dropped the request.")
            finally:
                self._load[backend] -= 1
        return error(502, "No backend answers.")
