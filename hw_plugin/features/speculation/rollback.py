"""Takes rejected drafts back out of a hybrid's recurrent state.

vLLM gives each request a spare block of state for each draft, after the one that it is running in.
In a short step the kernels leave the state after its first token in the first of those, and so on.
"""

from typing import Any

from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.block_table import CPUBlockTables

from hw_plugin.layers.recurrent import RecurrentLayer


class StateRollback:
    def __init__(
        self, layers: dict[str, Any], cache: KVCacheConfig, tables: CPUBlockTables
    ) -> None:
        groups = zip(cache.kv_cache_groups, tables.block_tables, tables.block_sizes, strict=True)
        self._groups = [
            ([state for name in group.layer_names for state in layers[name].kv_cache], table, size)
            for group, table, size in groups
            if group.layer_names and isinstance(layers[group.layer_names[0]], RecurrentLayer)
        ]

    def keep(self, slot: int, first: int, fed: int, kept: int) -> None:
        """Rolls the state back to `kept` of the `fed` tokens that began at position `first`."""
        for states, table, size in self._groups:
            running = (first + fed - 1) // size
            # Each is a column of the block table, and how many of the tokens its state must have.
            wanted = [(running, kept)] if kept < fed else []
            # The prefix cache takes a block that has filled for the state at that block's end.
            if first < running * size <= first + kept:
                wanted.append((running - 1, running * size - first))
            for column, count in wanted:
                to, source = table[slot, [column, running + count]].tolist()
                for state in states:
                    state[to] = state[source]
