"""The pooling modes of sentence-transformers, on texts that lie end to end."""

from collections.abc import Sequence

import torch
from torch import Tensor
from vllm.model_executor.layers.pooler.seqwise import SequencePoolingMethod
from vllm.v1.pool.metadata import PoolingMetadata

from hw_plugin.native import ops

# In a request's `extra_kwargs`: how many of its first tokens to leave out.
SKIPPED = "prompt_length"


def _pool(mode: str, rows: Tensor, positions: Tensor, counts: Tensor) -> Tensor:
    if mode in ("cls", "lasttoken"):
        return rows[counts.cumsum(0) - (counts if mode == "cls" else 1)]
    if mode == "max":
        return torch.segment_reduce(rows, "max", lengths=counts)
    if mode == "weightedmean":
        weights = (positions + 1).float()[:, None]
        return ops.segment_means(rows * weights, counts) / ops.segment_means(weights, counts)
    means = ops.segment_means(rows, counts)
    return means if mode == "mean" else means * counts.float().sqrt()[:, None]


class Pooling(SequencePoolingMethod):
    def __init__(self, modes: Sequence[str]) -> None:
        super().__init__()
        self._modes = modes

    def forward(self, hidden_states: Tensor, pooling_metadata: PoolingMetadata) -> Tensor:
        cursor = pooling_metadata.get_pooling_cursor()
        if cursor.is_partial_prefill():
            raise RuntimeError("This pooling needs a whole text in one step.")
        rows, positions, counts, start = list[int](), list[int](), list[int](), 0
        lengths = cursor.prompt_lens_cpu.tolist()
        for length, params in zip(lengths, pooling_metadata.pooling_params, strict=True):
            skipped = min((params.extra_kwargs or {}).get(SKIPPED, 0), length - 1)
            rows += range(start + skipped, start + length)
            positions += range(skipped, length)
            counts.append(length - skipped)
            start += length
        kept = hidden_states[torch.tensor(rows)].float()
        given = kept, torch.tensor(positions), torch.tensor(counts, dtype=torch.int32)
        return torch.cat([_pool(mode, *given) for mode in self._modes], dim=1)
