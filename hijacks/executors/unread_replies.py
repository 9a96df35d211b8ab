from hijacks.registry import Hijack, Proceed
from hw_plugin.config import releases
from hw_plugin.config.vllm_types import MultiprocExecutor
from hw_plugin.parallel import replies

hijack = Hijack(
    "unread_replies",
    summary="Reads every rank's reply to a call that failed on one.",
    reason="vLLM 0.35 stops at the first failure, such as a bad LoRA adapter's, so each later call "
    "gets the other ranks' replies to the call before it.",
    retire_when="The plugin no longer supports vLLM 0.35.",
    dispensable=True,
)


@hijack.around(
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor.collective_rpc",
    signature="(self, method, timeout=..., args=..., kwargs=..., non_block=..., "
    "unique_reply_rank=..., kv_output_aggregator=..., ec_output_aggregator=...)",
)
def collective_rpc(
    proceed: Proceed, executor: MultiprocExecutor, *, non_block: bool, unique_reply_rank: int | None
) -> object:
    is_step = non_block or unique_reply_rank is not None  # Its failure ends the engine.
    if is_step or not releases.LEAVES_REPLIES_UNREAD:
        return proceed()
    return replies.reading_all(executor, proceed)
