import math
import time
from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "remote_replies",
    summary="Ends the engine's wait for a rank on another host once its executor has failed.",
    reason="vLLM cancels a wait on shared memory but not one on a socket, so requests hang for "
    "five minutes after a remote rank dies.",
    retire_when="MessageQueue.shutdown wakes a remote reader.",
)

_CHECK_SECONDS = 1


@hijack.wraps(
    "vllm.distributed.device_communicators.shm_broadcast:MessageQueue.dequeue",
    signature="(self, timeout=..., indefinite=...)",
)
def dequeue(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> Any:
    if not queue._is_remote_reader:
        return wrapped(*args, **kwargs)
    timeout = args[0] if args else kwargs.get("timeout")
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    # `readable` raises once the queue is shut down.
    while not queue.readable() and (left := deadline - time.monotonic()) > 0:
        queue.remote_socket.poll(math.ceil(1000 * min(left, _CHECK_SECONDS)))
    return wrapped(timeout=0)
