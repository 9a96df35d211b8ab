"""Keeps one request's tokenizing or compiling from holding up the other requests'."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from hw_plugin.features.fairness import grammar_cost

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send
    from vllm.v1.request import Request

_request: ContextVar[object] = ContextVar("request", default=None)
_QUICK_SECONDS, _QUICK_THREADS = 0.25, 2


def marking_requests(app: ASGIApp) -> ASGIApp:
    """Wraps `app` to tag each request in a context variable, which its tasks inherit."""

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        _request.set(object())
        await app(scope, receive, send)

    return marked


class RoundRobin(Executor):
    """Runs a job of each request in turn, on another executor's threads."""

    def __init__(self, threads: Executor) -> None:
        self._threads, self._lock = threads, threading.Lock()
        self._jobs: dict[object, deque[tuple[Future[Any], Callable[[], object]]]] = {}

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        job: tuple[Future[Any], Callable[[], object]] = Future(), lambda: fn(*args, **kwargs)
        with self._lock:
            self._threads.submit(self._run_next)
            self._jobs.setdefault(_request.get(), deque()).append(job)
        return job[0]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait, cancel_futures=cancel_futures)

    def _run_next(self) -> None:
        with self._lock:
            jobs = self._jobs.pop(request := next(iter(self._jobs)))
            future, function = jobs.popleft()
            if jobs:
                self._jobs[request] = jobs
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)


class GrammarCompilers:
    """Compiles grammars, quick ones on their own threads, and skips finished requests."""

    def __init__(self, slow: Executor) -> None:
        self._slow, self._quick = slow, ThreadPoolExecutor(_QUICK_THREADS)

    def submit(self, compile: Callable[..., Any], request: Request, *rest: object) -> Future[Any]:
        def unless_finished() -> object:
            if request.is_finished():
                raise CancelledError
            return compile(request, *rest)

        assert request.structured_output_request
        is_quick = grammar_cost.seconds(request.structured_output_request.params) < _QUICK_SECONDS
        return (self._quick if is_quick else self._slow).submit(unless_finished)

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        for threads in (self._slow, self._quick):
            threads.shutdown(*args, **kwargs)
