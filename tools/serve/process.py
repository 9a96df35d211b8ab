"""One model's server, as the front sees it: from its fork to its end."""

from __future__ import annotations

import asyncio
import functools
import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

import aiohttp
import psutil

from hw_plugin import Refusal

from .. import gateway
from . import child, sockets
from .catalogue import Model

logger = logging.getLogger(__name__)

URL = "http://model"
POLL_SECONDS = 0.02
# A server that has no request left needs this long at most, to save its prompt cache and end.
_CLOSING_SECONDS = 30
_CONTEXT = multiprocessing.get_context("forkserver")


class Failure(Exception):
    """A model did not load, or has died."""


@contextmanager
def fork_server() -> Iterator[None]:
    """Starts the process from which all others are forked, and keeps a way to its socket."""
    _CONTEXT.set_forkserver_preload([f"{__package__}.preloaded"])
    resource_tracker.ensure_running()
    # It inherits this, or a Ctrl-C during its imports would print a traceback.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    with ExitStack() as kept:
        with sockets.private_folder() as folder, sockets.pinned(folder) as short:
            with mock.patch("multiprocessing.util.get_temp_dir", return_value=short):
                forkserver.ensure_running()
            state = vars(vars(forkserver)["_forkserver"])
            address = sockets.pinned(state["_forkserver_address"])
            state["_forkserver_address"] = kept.enter_context(address)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        yield


async def fork(target: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Connection]:
    ours, theirs = _CONTEXT.Pipe()
    process = _CONTEXT.Process(target=target, args=(*arguments, theirs), name="MainProcess")
    with theirs:
        await asyncio.to_thread(process.start)
    return process, ours


def _receive(connection: Connection) -> Any:
    with suppress(EOFError, OSError):
        return connection.recv() if connection.poll() else None


async def check(models: list[Model]) -> None:
    """Has vLLM parse each model's flags, and notes the names of its adapters."""
    _, connection = await fork(child.check, models)
    with connection:
        await asyncio.to_thread(connection.poll, None)
        answer = _receive(connection) or "vLLM could not be imported. Its error is above."
    if isinstance(answer, str):
        raise Refusal(answer)
    for model, adapters in zip(models, answer, strict=True):
        model.adapters = adapters


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    session: aiohttp.ClientSession  # Set once the server has made its socket.

    def __init__(self, model: Model, budget: int | None, admit: Admit) -> None:
        self.model, self._budget, self._admit = model, budget, admit
        self._held = AsyncExitStack()
        self.users, self.last_used = 0, time.monotonic()
        self.bytes = 0  # Set once there is room for them.
        self.is_ready = self.is_leaving = False
        self.cause = "it was stopped"
        self._family: list[psutil.Process] = []
        self._has_loaded_or_failed = asyncio.Event()
        self.life = asyncio.create_task(self._live())

    def is_sound(self) -> bool:
        """Whether the server and its engine are alive. vLLM takes seconds to notice a death."""
        return all(map(_is_alive, self._family))

    async def wait_until_ready(self) -> None:
        await self._has_loaded_or_failed.wait()
        if not self.is_ready:
            raise Failure(f"The model {self.model.name!r} did not load: {self.cause}")

    async def _answers(self, address: Path) -> bool:
        if not hasattr(self, "session"):
            if not address.exists():
                return False
            path = self._held.enter_context(sockets.pinned(address))
            session = gateway.session(functools.partial(aiohttp.UnixConnector, path))
            self.session = await self._held.enter_async_context(session)
        return await gateway.healthy(self.session, URL)

    async def _note_context(self) -> None:
        """Records the server's context length, which it shortens if memory is short."""
        try:
            async with self.session.get(f"{URL}/v1/models", raise_for_status=True) as reply:
                self.model.max_model_len = (await reply.json())["data"][0]["max_model_len"]
        except aiohttp.ClientError as error:
            raise Failure(f"it did not list its models: {error}") from error

    async def _load(self, process: BaseProcess, connection: Connection, address: Path) -> None:
        start = time.monotonic()
        while process.is_alive() and not (self.is_leaving and not self.users):
            if isinstance(message := _receive(connection), int):
                await self._admit(self, message)
                with suppress(OSError):
                    connection.send(True)
            elif message:
                self.cause = message
                return
            if await self._answers(address):
                await self._note_context()
                self.model.loads += 1
                with suppress(psutil.NoSuchProcess):
                    own = psutil.Process(process.pid)
                    self._family = [own, *filter(_is_engine, own.children())]
                    self.is_ready, self.last_used = True, time.monotonic()
                    logger.info("Loaded %s in %.1f s.", self.model.name, self.last_used - start)
                return
            await asyncio.sleep(POLL_SECONDS)
        self.cause = _receive(connection) or _ending(process)

    async def _end(self, process: BaseProcess) -> None:
        if self.is_ready and self.is_sound():
            process.terminate()
            await asyncio.to_thread(process.join, _CLOSING_SECONDS)
        assert process.pid
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # It may not have made its own group yet.
        while process.is_alive() or any(map(_is_alive, self._family)):
            await asyncio.sleep(POLL_SECONDS)

    async def _live(self) -> None:
        process = None
        try:
            address = self._held.enter_context(sockets.private_folder()) / "api"
            process, connection = await fork(child.serve, self.model, address, self._budget)
            with connection:
                await self._load(process, connection, address)
            self.is_leaving |= not self.is_ready
            self._has_loaded_or_failed.set()
            while self.is_ready and self.is_sound() and (self.users or not self.is_leaving):
                await asyncio.sleep(10 * POLL_SECONDS)
            if not self.is_sound():
                self.cause = _ending(process)
            if not (self.is_ready and self.is_sound()):
                logger.error("The server of %s has failed: %s", self.model.name, self.cause)
        except (OSError, EOFError, Failure) as error:
            self.cause = str(error)
        finally:
            self.is_leaving = True
            self._has_loaded_or_failed.set()
            if process:
                await self._end(process)
            await self._held.aclose()


Admit = Callable[[Server, int], Awaitable[None]]


def _is_engine(process: psutil.Process) -> bool:
    return process.name().startswith("VLLM::")


def _ending(process: BaseProcess) -> str:
    if (status := process.exitcode) is None:
        return "its engine has died. The log says why, unless memory ran out."
    if status < 0:
        return f"its process got {signal.Signals(-status).name}. Memory may have run out."
    return f"its process ended with status {status}. The log says why."
