from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "block_tables",
    summary="Prepares the block tables and slot mappings of all KV groups in one native call.",
    reason="vLLM makes two operator calls and several tensors for each KV group on every step, "
    "and more for a sliding window.",
    retire_when="vLLM's CPU runner prepares all groups in one operator.",
)


@hijack.adds("vllm.v1.worker.cpu.block_table:CPUBlockTables")
def prepare(self: Any, input_batch: Any, num_computed_tokens: Any) -> Any:
    from hw_plugin import block_tables

    return block_tables.prepare(self, input_batch, num_computed_tokens)


@hijack.wraps(
    "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.prepare_attn",
    signature="(self, input_batch)",
)
def prepare_attn(wrapped: Any, runner: Any, args: Any, kwargs: Any) -> Any:
    computed = runner.req_states.num_computed_tokens
    return runner.block_tables.prepare(*args, **kwargs, num_computed_tokens=computed)
