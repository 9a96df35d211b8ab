"""How an API server stops: it refuses new requests, lets others finish, and ends the rest."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Awaitable
from http import HTTPStatus
from typing import TYPE_CHECKING

from starlette.responses import JSONResponse
from vllm.exceptions import GracefulHTTPError

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send
    from vllm.v1.engine.async_llm import AsyncLLM

logger = logging.getLogger("vllm.hw_plugin")

# The default for --shutdown-timeout. Kubernetes allows 30 seconds in all, by default.
DRAIN_SECONDS = 20
# What a process and a client's connection are given to close, once they have nothing left to do.
GRACE_SECONDS, CLOSING_SECONDS = 8, 2
# Tells one of several API servers that the engines have failed, so that draining would be in vain.
SKIP_DRAIN = signal.SIGUSR2


class RefuseWhileDraining:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        draining = scope["type"] == "http" and getattr(scope["app"].state, "draining", False)
        if not draining or scope["path"].endswith("/metrics"):
            return await self._app(scope, receive, send)
        error = {"message": "The server is shutting down.", "type": "Unavailable", "code": 503}
        await JSONResponse({"error": error}, 503, {"Connection": "close"})(scope, receive, send)


def _wait_for_requests(engine: AsyncLLM, seconds: float) -> int:
    """Returns how many are still unfinished."""
    deadline = time.monotonic() + seconds
    while (count := engine.output_processor.get_num_unfinished_requests()) and not engine.errored:
        if time.monotonic() >= deadline:
            return count
        time.sleep(0.05)
    return 0


def drain(engine: AsyncLLM, seconds: float) -> None:
    """Blocks, so it must not run on the event loop, which has the requests to serve meanwhile."""
    if count := _wait_for_requests(engine, seconds):
        logger.warning("Ending %d requests that did not finish within --shutdown-timeout.", count)
        error = GracefulHTTPError(
            "The server shut down before this request had finished.", HTTPStatus(503)
        )
        assert engine.output_handler
        loop = engine.output_handler.get_loop()
        loop.call_soon_threadsafe(engine.output_processor.propagate_error, error)
        _wait_for_requests(engine, 1)


async def then_fail(closing: Awaitable[object]) -> None:
    await closing
    raise SystemExit("The engine has died, so the server has stopped.")
