"""Prepares the block tables and slot mappings of all KV groups in one native call."""

from __future__ import annotations

from array import array

from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.cpu.block_table import CPUBlockTables
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.native import library
from hw_plugin.native.library import Input


def _program(tables: CPUBlockTables) -> array[int]:
    requests, starts, positions, computed, rows = map(Input, range(5))
    program = array("q")
    for group, block_size in enumerate(tables.block_sizes):
        table, reach = tables.block_tables[group], tables._sliding_window_reach[group]
        gather = tables.input_block_tables[group], table, requests, tables.num_blocks[group], rows
        window = computed if reach else None, reach, block_size
        program.extend(library.encode_call("gather_block_table", *gather, *window))
        slots = tables.slot_mappings[group], table, requests, starts, positions, block_size
        enabled = tables._slot_mapping_enabled[group]
        program.extend(library.encode_call("slot_mapping", *slots, enabled, PAD_SLOT_ID))
    return program


def prepare(
    tables: CPUBlockTables, batch: InputBatch, computed: Tensor
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Returns what `tables.gather_block_tables` and `compute_slot_mappings` would for a batch."""
    padded = batch.num_reqs_after_padding
    if tables.num_kv_cache_groups:
        if "hw_program" not in vars(tables):
            # It points into buffers that `tables` makes once and keeps.
            vars(tables)["hw_program"] = _program(tables)
        # Rows that the last batch filled are cleared too.
        rows = max(padded, tables._num_dirty_rows)
        tables._num_dirty_rows = batch.num_reqs
        inputs = batch.idx_mapping, batch.query_start_loc, batch.positions, computed, rows
        library.run(vars(tables)["hw_program"], inputs)
    return (
        tuple(table[:padded] for table in tables.input_block_tables),
        tables.slot_mappings[:, : batch.num_tokens_after_padding],
    )
