"""Runs two functions by turns, each on its own thread, and never both at once."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Any


class _Abandoned(BaseException):
    """Unwinds one function when the other has raised."""


class _Turns:
    def __init__(self) -> None:
        self._go = threading.Semaphore(1), threading.Semaphore(0)
        self._ended = [False, False]
        self.error: BaseException | None = None

    def _wait(self, index: int) -> None:
        self._go[index].acquire()
        if self.error:
            raise _Abandoned

    def hand_over(self, index: int) -> None:
        if not self._ended[1 - index]:
            self._go[1 - index].release()
            self._wait(index)

    def play(self, index: int, function: Callable[[], Any]) -> Any:
        token = _player.set((self, index))
        try:
            self._wait(index)
            return function()
        except BaseException as error:
            self.error = self.error or error
        finally:
            _player.reset(token)
            self._ended[index] = True
            self._go[1 - index].release()


_player: ContextVar[tuple[_Turns, int] | None] = ContextVar("player", default=None)


def lane() -> int:
    """Which of the two this thread is running. Outside `alternate`, 0."""
    player = _player.get()
    return player[1] if player else 0


def hand_over() -> None:
    """Returns when the other has had its turn. Outside `alternate`, at once."""
    if player := _player.get():
        player[0].hand_over(player[1])


def alternate(functions: Sequence[Callable[[], Any]], helper: Executor) -> list[Any]:
    """The first begins, on this thread. The first error is raised, once both have ended."""
    turns = _Turns()
    second = helper.submit(turns.play, 1, functions[1])
    results = [turns.play(0, functions[0]), second.result()]
    if turns.error:
        raise turns.error
    return results
