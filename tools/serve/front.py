"""The one address: its own routes, and all others passed to the model that a request names."""

import asyncio
import logging
import os
import signal
import socket
import time
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import aiohttp
from aiohttp import web

from hw_plugin.api import access
from hw_plugin.features import draining, index
from hw_plugin.features.input_checks import body_limits
from hw_plugin.features.stored_responses import response_store
from hw_plugin.startup import command, mistakes

from .. import gateway
from ..gateway import Gate, error
from . import catalogue, metrics, process, routing
from .catalogue import Model
from .contexts import Contexts
from .process import URL, Failure, Server
from .residency import Residency
from .waiting import Stream

logger = logging.getLogger(__name__)


class Front:
    def __init__(self, models: list[Model], residency: Residency, contexts: Contexts) -> None:
        self._models, self._named, self._residency = models, catalogue.by_name(models), residency
        self._contexts, self._started = contexts, int(time.time())
        # Every model reads the one store of responses, so any that has this route can fetch one.
        self._last_responder: Model | None = None
        self._requests: set[asyncio.Timeout] = set()
        self._is_draining = False

    def application(self, gate: Gate) -> web.Application:
        application = gate.application(self._health)
        application.router.add_get("/", self._index)
        application.router.add_get("/v1/models", self._list)
        application.router.add_get("/v1/models/{name:.+}", self._retrieve)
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

    async def _cards(self) -> dict[str, dict[str, object]]:
        lengths = await self._contexts.lengths()
        loaded = self._residency.loaded()
        return {
            name: {"id": name, "object": "model", "created": self._started, "owned_by": "vllm"}
            | {"root": model.name, "loaded": model.name in loaded}
            | {"max_model_len": model.max_model_len or lengths.get(model.name)}
            for name, model in self._named.items()
        }

    async def _list(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [*(await self._cards()).values()]})

    async def _retrieve(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._named:
            return error(404, index.no_such_model(name, self._named))
        return web.json_response((await self._cards())[name])

    async def _metrics(self, request: web.Request) -> web.Response:
        text = await metrics.of([model.name for model in self._models], self._residency.loaded())
        return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4"})

    def _default(self, request: web.Request) -> Model | None:
        if len(self._models) == 1:
            return self._models[0]
        return self._last_responder if request.path.startswith("/v1/responses/") else None

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if self._is_draining:
            return error(503, draining.REFUSED)
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return error(501, "WebSockets are not passed on. Serve that model with `vllm serve`.")
        try:
            name, streams = await routing.wish_of(request)
        except ValueError as cause:
            return error(400, f"The body cannot be read: {cause}")
        if not (model := self._named.get(name) if name else self._default(request)):
            if name:
                return error(404, index.no_such_model(name, self._named))
            names = ", ".join(map(repr, self._named))
            return error(400, f"Name a `model`, in the body or as ?model=. These exist: {names}.")
        stream = Stream(request)
        try:
            async with asyncio.timeout(None) as deadline:
                self._requests.add(deadline)
                return await self._pass_on(request, model, stream, streams)
        except Failure as failure:
            message = str(failure)
        except TimeoutError:
            message = draining.CUT_SHORT
        finally:
            self._requests.discard(deadline)
        return await stream.fail(503, message)  # Draining does not wait for a client to read this.

    async def _pass_on(
        self, request: web.Request, model: Model, stream: Stream, streams: bool
    ) -> web.StreamResponse:
        async with AsyncExitStack() as held:
            if streams:
                stream.timer.start(stream.fill)
            try:
                server = await held.enter_async_context(self._residency.using(model))
                try:
                    reply = await gateway.send_on(server.session, request, URL)
                except (aiohttp.ClientError, RuntimeError) as cause:
                    raise Failure(await _cause_of_death(server)) from cause
            finally:
                stream.timer.stop()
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
            chunks = _chunks(reply, server, held)
            return await gateway.relay(request, chunks, stream.response, last_words)

    async def drain(self) -> None:
        self._is_draining = True
        for deadline in self._requests:
            deadline.reschedule(asyncio.get_running_loop().time() + draining.DRAIN_SECONDS)
        while self._requests:
            await asyncio.sleep(process.POLL_SECONDS)


async def _chunks(
    reply: aiohttp.ClientResponse, server: Server, held: AsyncExitStack
) -> AsyncIterator[bytes]:
    """Yields the reply, and releases the model at its end, however little the client has read."""
    async with held:
        async for chunk in reply.content.iter_any():
            if b'"error"' in chunk and not server.is_sound():  # vLLM's own does not say why.
                raise aiohttp.ClientPayloadError
            yield chunk


async def _cause_of_death(server: Server) -> str:
    await asyncio.wait([server.life], timeout=2)
    cause = server.cause if server.life.done() else "it dropped the request."
    return f"The model {server.model.name!r} has failed: {cause}"


def _bound(host: str, port: int) -> socket.socket:
    """Binds a socket without listening, so that a port in use is found before vLLM's imports."""
    try:
        bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except (OSError, OverflowError) as cause:
        raise mistakes.of_address(cause, host, port) from cause
    return bound


async def serve(models: list[Model], arguments: Namespace) -> None:
    keys = access.Keys(arguments.api_key)
    os.environ.pop("VLLM_API_KEY", None)  # Only the front can reach the models' servers.
    host = arguments.host or ("0.0.0.0" if keys else "127.0.0.1")
    origins = access.Origins(arguments.allowed_origins, host, keys)
    gate, bound = Gate(keys, origins, body_limits.MAX_BODY_BYTES), _bound(host, arguments.port)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, command.stop)
    response_store.share_with_children()
    budget = arguments.memory_gib and int(arguments.memory_gib * 2**30)
    with process.fork_server():
        await process.check(models)
        residency, contexts = Residency(budget, arguments.idle_seconds), Contexts(models, budget)
        front, stopping = Front(models, residency, contexts), asyncio.Event()
        runner = web.AppRunner(
            front.application(gate), shutdown_timeout=draining.CLOSING_SECONDS, **gateway.OPTIONS
        )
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
        await asyncio.gather(residency.close(), contexts.close())
