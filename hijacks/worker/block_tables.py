from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members

if TYPE_CHECKING:
    import torch
    from vllm.v1.worker.cpu.block_table import CPUBlockTables
    from vllm.v1.worker.cpu.input_batch import InputBatch
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

hijack = Hijack(
    "block_tables",
    summary="Prepares the block tables and slot mappings of all KV groups in one native call.",
    reason="vLLM makes two operator calls and several tensors for each KV group on every step, "
    "and more for a sliding window.",
    retire_when="vLLM's CPU runner prepares all groups in one operator.",
    dispensable=True,
)


_TABLES = "vllm.v1.worker.cpu.block_table:CPUBlockTables"
hijack.relies_on(*members(_TABLES, "_sliding_window_reach _slot_mapping_enabled _num_dirty_rows"))


@hijack.adds(_TABLES)
def prepare(
    self: CPUBlockTables, input_batch: InputBatch, num_computed_tokens: torch.Tensor
) -> object:
    from hw_plugin.worker import block_tables

    return block_tables.prepare(self, input_batch, num_computed_tokens)


@hijack.around(f"{shared.RUNNER}.prepare_attn", signature="(self, input_batch)", replaces=True)
def prepare_attn(
    _: Proceed, runner: StandaloneCPUModelRunner, *, input_batch: InputBatch
) -> object:
    return prepare(runner.block_tables, input_batch, runner.req_states.num_computed_tokens)
