"""How an API server stops: it refuses new requests, lets others finish, and ends the rest."""

from __future__ import annotations

import asyncio
import functools
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from starlette.responses import JSONResponse
from vllm.exceptions import GracefulHTTPError

from hw_plugin import logger
from hw_plugin.features.draining import CLOSING_SECONDS, CUT_SHORT, REFUSED

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.utils import APIServerProcessManager


# What a process is given to close, once it has nothing left to do.
GRACE_SECONDS = 8
# Tells one of several API servers that the engines have failed, so that draining would be in vain.
SKIP_DRAIN = signal.SIGUSR2


@dataclass
class Traffic:
    engine: AsyncLLM | None = None
    is_draining: bool = False
    # The engine does not know of one that is still fetching an image, or being tokenized.
    open_requests: int = 0


# One for the process, as the signal is.
_traffic = Traffic()


class RefuseWhileDraining:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].endswith("/metrics"):
            return await self._app(scope, receive, send)
        if _traffic.is_draining:
            error = {"message": REFUSED, "type": "Unavailable", "code": 503}
            reply = JSONResponse({"error": error}, 503, {"Connection": "close"})
            return await reply(scope, receive, send)
        _traffic.open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            _traffic.open_requests -= 1


def _wait_for_requests(engine: AsyncLLM, seconds: float) -> int:
    """Waits up to `seconds` for requests to finish, and returns how many have not."""
    deadline = time.monotonic() + seconds
    while not engine.errored:
        count = max(engine.output_processor.get_num_unfinished_requests(), _traffic.open_requests)
        if not count or time.monotonic() >= deadline:
            return count
        time.sleep(0.05)
    return 0


def _drain(engine: AsyncLLM, seconds: float) -> None:
    """Refuses new requests, waits for the open ones, and fails those left after `seconds`.

    It blocks, so it must not run on the event loop, which has the requests to serve meanwhile.
    """
    _traffic.is_draining = True
    if count := _wait_for_requests(engine, seconds):
        logger.warning("Ending %d requests that did not finish within --shutdown-timeout.", count)
        error = GracefulHTTPError(CUT_SHORT, HTTPStatus(503))
        if engine.output_handler:  # It may start only with the engine's first request.
            loop = engine.output_handler.get_loop()
            loop.call_soon_threadsafe(engine.output_processor.propagate_error, error)
        _wait_for_requests(engine, 1)


async def _then_fail(closing: Awaitable[object]) -> None:
    await closing
    raise SystemExit("The engine has died, so the server has stopped.")


async def serve(engine: AsyncLLM | None, serve_http: Callable[..., Awaitable[Any]]) -> object:
    _traffic.engine = engine
    if engine:
        skip = functools.partial(setattr, engine.vllm_config, "shutdown_timeout", 0)
        asyncio.get_running_loop().add_signal_handler(SKIP_DRAIN, skip)
    closing = await serve_http(timeout_graceful_shutdown=CLOSING_SECONDS)
    has_died = engine and engine.errored and not _traffic.is_draining
    return _then_fail(closing) if has_died else closing


def stop_engine(engine: AsyncLLM, seconds: float | None, shutdown: Callable[..., None]) -> None:
    # After a signal, the server calls this on a thread of its own.
    if engine is not _traffic.engine or threading.current_thread() is threading.main_thread():
        return shutdown()
    _drain(engine, seconds or 0)
    # What the engine may still hold, such as blocks for a decoder to fetch, gets only the grace.
    shutdown(timeout=0)


def skip_draining(servers: APIServerProcessManager) -> None:
    for process in servers.processes:
        if process.pid and process.is_alive():
            os.kill(process.pid, SKIP_DRAIN)
