"""The one address: its own routes, and all others passed to the model that a request names."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import tempfile
import time
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from hw_plugin.api import access, body_limits, response_store
from hw_plugin.startup import command, mistakes

from .. import gateway
from ..gateway import Keys, error
from . import catalogue, metrics, process, routing
from .catalogue import Model
from .process import URL, Failure, Server
from .residency import Residency
from .waiting import Stream

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 20  # As `vllm serve` has it.


async def _allow_any_origin(request: web.Request, response: web.StreamResponse) -> None:
    if "Origin" in request.headers:  # As vLLM does by default.
        response.headers.setdefault("Access-Control-Allow-Origin", "*")


class Front:
    def __init__(self, models: list[Model], residency: Residency) -> None:
        self._models, self._named, self._residency = models, catalogue.by_name(models), residency
        self._started = int(time.time())
        # Every model reads the one store of responses, so any that has this route can fetch one.
        self._last_responder: Model | None = None
        self._requests: set[asyncio.Timeout] = set()
        self._is_draining = False

    def application(self, keys: Keys) -> web.Application:
        application = gateway.application(keys, body_limits.MAX_BODY_BYTES, self._health)
        application.on_response_prepare.append(_allow_any_origin)
        application.router.add_get("/", self._index)
        application.router.add_get("/v1/models", self._list)
        application.router.add_get("/metrics", self._metrics)
        application.router.add_route("*", "/{path:.*}", self._handle)
        return application

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=503 if self._is_draining else 200)

    async def _index(self, request: web.Request) -> web.StreamResponse:
        if "model" in request.query:
            return await self._handle(request)
        routes = "Those of `vllm serve`, by the request's `model`. GET /?model=NAME lists them."
        return web.json_response({"models": [*self._named], "routes": routes})

    async def _list(self, request: web.Request) -> web.Response:
        loaded = self._residency.loaded()
        cards = [
            {"id": name, "object": "model", "created": self._started, "owned_by": "vllm"}
            | {"root": model.name, "loaded": model.name in loaded}
            for name, model in self._named.items()
        ]
        return web.json_response({"object": "list", "data": cards})

    async def _metrics(self, request: web.Request) -> web.Response:
        text = await metrics.of([model.name for model in self._models], self._residency.loaded())
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})

    def _default(self, request: web.Request) -> Model | None:
        if len(self._models) == 1:
            return self._models[0]
        return self._last_responder if request.path.startswith("/v1/responses/") else None

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if access.is_preflight(request.method, request.headers):
            asked = request.headers.get("Access-Control-Request-Headers", "*")
            allowed = {"Access-Control-Allow-Methods": "*", "Access-Control-Allow-Headers": asked}
            return web.Response(headers=allowed)
        if self._is_draining:
            return error(503, "The server is shutting down.")
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return error(501, "WebSockets are not passed on. Serve that model with `vllm serve`.")
        try:
            name, streams = await routing.wish_of(request)
        except ValueError as cause:
            return error(400, f"The body cannot be read: {cause}")
        if not (model := self._named.get(name) if name else self._default(request)):
            names = ", ".join(map(repr, self._named))
            if name:
                return error(404, f"There is no model {name[:200]!r}. These exist: {names}.")
            return error(400, f"Name a `model`, in the body or as ?model=. These exist: {names}.")
        stream = Stream(request)
        try:
            async with asyncio.timeout(None) as deadline:
                self._requests.add(deadline)
                return await self._pass_on(request, model, stream, streams)
        except Failure as failure:
            return await stream.fail(503, str(failure))
        except TimeoutError:
            return await stream.fail(503, "The server shut down before this request had finished.")
        finally:
            self._requests.discard(deadline)

    async def _pass_on(
        self, request: web.Request, model: Model, stream: Stream, streams: bool
    ) -> web.StreamResponse:
        async with AsyncExitStack() as held:
            async with stream.kept_alive(streams):
                server = await held.enter_async_context(self._residency.using(model))
                try:
                    reply = await gateway.send_on(server.session, request, URL)
                except (aiohttp.ClientError, RuntimeError) as cause:
                    raise Failure(await _cause_of_death(server)) from cause
            await held.enter_async_context(reply)
            if reply.status >= 500 and not server.is_sound():
                raise Failure(await _cause_of_death(server))
            if request.path == "/v1/responses" and reply.ok:
                self._last_responder = model
            if stream.response is not None and reply.content_type != "text/event-stream":
                return await stream.fail(reply.status, await reply.text())

            async def last_words(response: web.StreamResponse) -> None:
                await stream.write_error(response, 503, await _cause_of_death(server))

            if stream.response is None:
                stream.response = gateway.response_like(reply)
            return await gateway.relay(request, _chunks(reply, server), stream.response, last_words)

    async def drain(self) -> None:
        self._is_draining = True
        for deadline in self._requests:
            deadline.reschedule(asyncio.get_running_loop().time() + _DRAIN_SECONDS)
        while self._requests:
            await asyncio.sleep(process.POLL_SECONDS)


async def _chunks(reply: aiohttp.ClientResponse, server: Server) -> AsyncIterator[bytes]:
    async for chunk in reply.content.iter_any():
        if b'"error"' in chunk and not server.is_sound():  # vLLM's own does not say what happened.
            raise aiohttp.ClientPayloadError
        yield chunk


async def _cause_of_death(server: Server) -> str:
    await asyncio.wait([server.life], timeout=2)
    cause = server.cause if server.life.done() else "it dropped the request."
    return f"The model {server.model.name!r} has failed: {cause}"


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, but a port in use is found before vLLM's imports."""
    try:
        bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except (OSError, OverflowError) as cause:
        raise mistakes.of_address(cause, host, port) from cause
    return bound


async def serve(models: list[Model], arguments: Namespace) -> None:
    keys = Keys(arguments.api_key)
    os.environ.pop("VLLM_API_KEY", None)  # Only the front can reach the models' servers.
    host = arguments.host or ("0.0.0.0" if keys else "127.0.0.1")
    bound = _bound(host, arguments.port)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, command.stop)
    response_store.share_with_children()
    process.start_fork_server()
    await process.check(models)
    budget = arguments.memory_gib and int(arguments.memory_gib * 2**30)
    with tempfile.TemporaryDirectory(prefix="hw-plugin-") as folder:
        residency = Residency(Path(folder), budget, arguments.idle_seconds)
        front, stopping = Front(models, residency), asyncio.Event()
        options: dict[str, Any] = {
            "handler_cancellation": True,
            "auto_decompress": False,
            "access_log": None,
        }
        runner = web.AppRunner(front.application(keys), shutdown_timeout=2, **options)
        await runner.setup()
        await web.SockSite(runner, bound).start()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        names = ", ".join(model.name for model in models)
        logger.info("Serving on http://%s:%d: %s", host, arguments.port, names)
        idling = asyncio.create_task(residency.put_idle_ones_away())
        await stopping.wait()
        await front.drain()
        idling.cancel()
        await runner.cleanup()
        await residency.close()
