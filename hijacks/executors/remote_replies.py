from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import MessageQueue
from hw_plugin.parallel import replies

hijack = Hijack(
    "remote_replies",
    summary="Ends the engine's wait for a rank on another host once its executor has failed.",
    reason="vLLM cancels a wait on shared memory but not one on a socket, so requests hang for "
    "five minutes after a remote rank dies.",
    retire_when="MessageQueue.shutdown wakes a remote reader.",
    dispensable=True,
)

_QUEUE = "vllm.distributed.device_communicators.shm_broadcast:MessageQueue"
hijack.relies_on(f"{_QUEUE}._is_remote_reader")


@hijack.around(f"{_QUEUE}.dequeue", signature="(self, timeout=..., indefinite=...)")
def dequeue(proceed: Proceed, queue: MessageQueue, *, timeout: float | None) -> object:
    if not queue._is_remote_reader:
        return proceed()
    replies.wait_for_remote(queue, timeout)
    return proceed(timeout=0, indefinite=False)
