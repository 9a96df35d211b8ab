from __future__ import annotations

from typing import TYPE_CHECKING, Any

import wrapt

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

hijack = Hijack(
    "unread_replies",
    summary="Reads every rank's reply to a call that failed on one.",
    reason="vLLM 0.35 stops at the first failure, such as a bad LoRA adapter's, so each later call "
    "gets the other ranks' replies to the call before it.",
    retire_when="The plugin no longer supports vLLM 0.35.",
)


# Only a rank that waits in a collective for the failed one would take so long.
_SECONDS = 60


class _Replies(wrapt.ObjectProxy):
    """A rank's queue of replies, which notes whether it has been read."""

    _self_read = False

    def dequeue(self, **options: object) -> object:
        self._self_read = True
        return self.__wrapped__.dequeue(**options)


@hijack.around(
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor.collective_rpc",
    signature="(self, method, timeout=..., args=..., kwargs=..., non_block=..., "
    "unique_reply_rank=..., kv_output_aggregator=..., ec_output_aggregator=...)",
)
def collective_rpc(
    proceed: Proceed, executor: MultiprocExecutor, *, non_block: bool, unique_reply_rank: int | None
) -> object:
    from hw_plugin.config import releases

    if not releases.LEAVES_REPLIES_UNREAD:
        return proceed()
    if non_block or unique_reply_rank is not None:
        return proceed()  # A step, whose failure ends the engine.
    queues = executor.response_mqs
    watched: list[Any] = [_Replies(queue) for queue in queues]
    executor.response_mqs = watched
    try:
        return proceed()
    except RuntimeError:
        unread = [queue for queue in watched if not queue._self_read]
        if len(unread) < len(watched) and not executor.is_failed:
            for queue in unread:
                queue.dequeue(timeout=_SECONDS)
        raise
    finally:
        if executor.response_mqs is watched:
            executor.response_mqs = queues
