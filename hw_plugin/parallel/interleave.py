"""Interleaves two functions, each on its own thread, so that only one of them runs at a time.

Two-batch overlap runs a microbatch in each. When one starts an all-reduce it calls `hand_over`, and
the other computes while the data travels.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any


class _Abandoned(BaseException):
    """Unwinds one function when the other has raised."""


class _Baton:
    """The right to run, which the two threads pass back and forth."""

    def __init__(self) -> None:
        self._may_run = threading.Semaphore(1), threading.Semaphore(0)
        self._ended = [False, False]
        self.error: BaseException | None = None

    def _wait(self, index: int) -> None:
        self._may_run[index].acquire()
        if self.error:
            raise _Abandoned

    def hand_over(self, index: int) -> None:
        if not self._ended[1 - index]:
            self._may_run[1 - index].release()
            self._wait(index)

    def run(self, index: int, function: Callable[[], Any]) -> Any:
        token = _current.set((self, index))
        try:
            self._wait(index)
            return function()
        except BaseException as error:
            self.error = self.error or error
        finally:
            _current.reset(token)
            self._ended[index] = True
            self._may_run[1 - index].release()


_current: ContextVar[tuple[_Baton, int] | None] = ContextVar("current", default=None)


def hand_over() -> None:
    """Lets the other function run until it hands back. Does nothing outside `alternate`."""
    if current := _current.get():
        current[0].hand_over(current[1])


def alternate(functions: Sequence[Callable[[], Any]], helper: Executor) -> list[Any]:
    """Runs two functions in turns, and returns their results.

    The first begins, on this thread. The first error is raised once both have ended.
    """
    baton = _Baton()
    second = helper.submit(baton.run, 1, functions[1])
    results = [baton.run(0, functions[0]), second.result()]
    if baton.error:
        raise baton.error
    return results
