"""How the engine reads its ranks' replies when one of them has failed."""

import math
import time
from collections.abc import Callable
from typing import Any

import wrapt

from hw_plugin.config.vllm_types import MessageQueue, MultiprocExecutor

_CHECK_SECONDS = 1
# Only a rank that waits in a collective for the failed one would take so long.
_REPLY_SECONDS = 60


def wait_for_remote(queue: MessageQueue, timeout: float | None) -> None:
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    # `readable` raises once the queue is shut down.
    while not queue.readable() and (left := deadline - time.monotonic()) > 0:
        queue.remote_socket.poll(math.ceil(1000 * min(left, _CHECK_SECONDS)))


class _Replies(wrapt.ObjectProxy):
    """A rank's queue of replies, which notes whether it has been read."""

    _self_read = False

    def dequeue(self, **options: object) -> object:
        self._self_read = True
        return self.__wrapped__.dequeue(**options)


def reading_all(executor: MultiprocExecutor, call: Callable[[], object]) -> object:
    queues = executor.response_mqs
    watched: list[Any] = [_Replies(queue) for queue in queues]
    executor.response_mqs = watched
    try:
        return call()
    except RuntimeError:
        unread = [queue for queue in watched if not queue._self_read]
        if len(unread) < len(watched) and not executor.is_failed:
            for queue in unread:
                queue.dequeue(timeout=_REPLY_SECONDS)
        raise
    finally:
        if executor.response_mqs is watched:
            executor.response_mqs = queues
