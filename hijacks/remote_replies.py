from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

hijack = Hijack(
    "remote_replies",
    summary="Ends the engine's wait for a rank on another host once its executor has failed.",
    reason="vLLM cancels a wait on shared memory but not one on a socket, so requests hang for "
    "five minutes after a remote rank dies.",
    retire_when="MessageQueue.shutdown wakes a remote reader.",
)


_CHECK_SECONDS = 1
_QUEUE = "vllm.distributed.device_communicators.shm_broadcast:MessageQueue"
hijack.relies_on(f"{_QUEUE}._is_remote_reader")


@hijack.around(f"{_QUEUE}.dequeue", signature="(self, timeout=..., indefinite=...)")
def dequeue(proceed: Proceed, queue: MessageQueue, *, timeout: float | None) -> object:
    if not queue._is_remote_reader:
        return proceed()
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    # `readable` raises once the queue is shut down.
    while not queue.readable() and (left := deadline - time.monotonic()) > 0:
        queue.remote_socket.poll(math.ceil(1000 * min(left, _CHECK_SECONDS)))
    return proceed(timeout=0, indefinite=False)
