"""An embedding table that is split between tensor-parallel ranks, with no torch operator."""

import functools
from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from hw_plugin.layers.linear import PackedWeight
from hw_plugin.native import ops


class HwVocabParallelEmbedding(VocabParallelEmbedding):
    def forward(self: Any, input_: Tensor) -> Tensor:
        shard, weight = self.shard_indices, getattr(self, "weight", None)
        if self.tp_size == 1 or self.num_added_embeddings or not isinstance(weight, PackedWeight):
            return super().forward(input_)
        if weight.packed.order is not None or weight.packed.input_scales is not None:
            return super().forward(input_)
        held = shard.org_vocab_start_index, shard.num_org_elements
        rows = ops.shard_rows(weight.packed, weight.shape[1], input_, *held, weight.dtype)
        if not self.reduce_results:
            return rows
        return (self.parallel_group or get_tp_group()).all_reduce(rows)


@functools.cache
def register() -> None:
    VocabParallelEmbedding.register_oot(HwVocabParallelEmbedding)
