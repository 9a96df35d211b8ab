"""Takes rejected drafts back out of a hybrid's recurrent state.

For one step, each draft borrows a spare block of state in each group of recurrent layers. The
kernels leave the state after the request's first token in its first spare block, and so on.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.hooks.worker import Runner
from hw_plugin.layers.recurrent import HwStateMetadataBuilder

# By request, its spare blocks for each group of recurrent layers.
Spares = dict[str, list[list[int]]]
# The attribute of a SchedulerOutput that carries them, since a user's scheduler may have its own
# class of output.
SPARES = "hw_plugin_spare_states"


class SpareStates:
    """The scheduler's side, which lends free blocks of the cache."""

    def __init__(self, cache: KVCacheManager) -> None:
        managers = cache.coordinator.single_type_managers
        self._sizes = [each.block_size for each in managers if isinstance(each, MambaManager)]
        self._pool, self._groups = cache.block_pool, len(managers)
        self._least_size = min((each.block_size for each in managers), default=1)
        self._lent: list[KVCacheBlock] = []

    def room(self, request: Request, most: int) -> int:
        """Returns how many drafts fit before the last token of the request's block of state.

        That token gets a plain step, in which vLLM enters the state in the prefix cache.
        """
        position = request.num_computed_tokens
        return min([most, *(max(size - 2 - position % size, 0) for size in self._sizes)])

    def lend(self, running: Sequence[Request], step_tokens: int) -> Spares:
        """Returns spare blocks for the requests' drafts, and drops the drafts that get none."""
        spares: Spares = {}
        if not self._sizes:
            return spares
        # No request is to be preempted for the sake of a draft.
        prefills = sum(request.is_prefill_chunk for request in running)
        wanted = len(running) + 2 * prefills + bool(prefills) * step_tokens // self._least_size
        for request in running:
            free = self._pool.get_num_free_blocks() - wanted * self._groups
            request.spec_token_ids = request.spec_token_ids[: max(free, 0) // len(self._sizes)]
            if count := len(request.spec_token_ids):
                groups = [self._pool.get_new_blocks(count) for _ in self._sizes]
                spares[request.request_id] = [[b.block_id for b in own] for own in groups]
                self._lent += (block for own in groups for block in own)
        return spares

    def take_back(self) -> None:
        if self._lent:
            self._pool.free_blocks(self._lent)
            self._lent = []


class StateRollback:
    """The worker's side, which has the kernels keep every state, and restores the right one."""

    def __init__(self, runner: Runner) -> None:
        layers, tables = runner.compilation_config.static_forward_context, runner.block_tables
        self._groups: list[tuple[list[Any], list[Any], np.ndarray, int]] = []
        for own, table, size in zip(
            runner.attn_groups, tables.block_tables, tables.block_sizes, strict=True
        ):
            builders = [group.get_metadata_builder() for group in own]
            if builders and isinstance(builders[0], HwStateMetadataBuilder):
                names = (name for group in own for name in group.layer_names)
                states = [state for name in names for state in layers[name].kv_cache]
                self._groups.append((builders, states, table.numpy(), size))

    def offer(self, batch: InputBatch, spares: Spares) -> None:
        """Gives the spare blocks to the builders of the coming pass's metadata."""
        for index, (builders, *_) in enumerate(self._groups):
            rows = [spares[name][index] if name in spares else [] for name in batch.req_ids]
            for builder in builders:
                builder.spare_blocks = rows

    def keep(self, slot: int, first: int, kept: int, spares: Iterable[list[int]]) -> None:
        """Rolls the state back to `kept` tokens of those that began at position `first`."""
        for (_, states, table, size), own in zip(self._groups, spares, strict=True):
            for state in states:
                state[table[slot, first // size]] = state[own[kept - 1]]
