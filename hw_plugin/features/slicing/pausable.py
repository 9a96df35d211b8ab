"""Runs a function that can stop part-way and go on later, on a thread of its own.

The function and its caller never run at the same time.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

Result = TypeVar("Result")


class _Cancelled(BaseException):
    """Unwinds the function from where it has paused."""


class Pausable(Generic[Result]):
    result: Result

    def __init__(self, function: Callable[[], Result]) -> None:
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._is_due: Callable[[], bool] = lambda: False
        self._cancelled = self._ended = False
        self._error: BaseException | None = None
        threading.Thread(target=self._run, args=(function,), name="hw-slices", daemon=True).start()

    def _wait(self) -> None:
        self._may_run.acquire()
        if self._cancelled:
            raise _Cancelled

    def _run(self, function: Callable[[], Result]) -> None:
        _pause.set(self._pause_if_due)
        try:
            self._wait()
            self.result = function()
        except _Cancelled:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._ended = True
            self._has_stopped.release()

    def _pause_if_due(self) -> None:
        if self._is_due():
            self._has_stopped.release()
            self._wait()

    def run_until(self, is_due: Callable[[], bool]) -> bool:
        """Resumes the function until it ends, or until `is_due()` holds at a `checkpoint`.

        Returns whether it has ended, or raises its error.
        """
        if not self._ended:
            self._is_due = is_due
            self._may_run.release()
            self._has_stopped.acquire()
        if self._error:
            raise self._error
        return self._ended

    def cancel(self) -> None:
        self._cancelled = True
        self.run_until(lambda: True)


_pause: ContextVar[Callable[[], None] | None] = ContextVar("pause", default=None)


def checkpoint() -> None:
    """Pauses the running `Pausable` if a pause is due. Does nothing on any other thread."""
    if pause := _pause.get():
        pause()
