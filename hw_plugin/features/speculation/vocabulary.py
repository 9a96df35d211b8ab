"""Lets a drafter read only the part of the LM head that a request is likely to need.

The head is most of a draft pass of one layer. A tokenizer gives common tokens low ids, and those of
one script or kind ids that are near each other.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from hw_plugin.layers.linear import PackedEmbeddingMethod

# A slice is read if it is among the first, or holds one of the request's last tokens. With Llama
# 3's tokenizer, on English prose and on code, 0.4 of the head then holds 0.96 of the next tokens.
_SLICES, _ALWAYS_READ, RECENT_TOKENS = 32, 4, 128
# A smaller vocabulary has too few rare tokens to leave out.
_LEAST_TOKENS = 1 << 16


def likely_ranges(recent: np.ndarray, size: int) -> list[list[int]]:
    """Returns the ranges of token ids to read after the `recent` tokens, in order."""
    width = -(-size // _SLICES)
    is_read = np.bincount(recent.clip(0, size - 1) // width, minlength=_SLICES) > 0
    is_read[:_ALWAYS_READ] = True
    edges = np.flatnonzero(np.diff(is_read, prepend=False, append=False))
    return (edges * width).clip(max=size).reshape(-1, 2).tolist()


class _SomeTokens(PackedEmbeddingMethod):
    def __init__(self, ranges: list[list[int]]) -> None:
        self._ranges = ranges

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, start = layer.weight, layer.shard_indices.org_vocab_start_index
        logits = x.new_full((len(x), len(weight)), -math.inf, dtype=torch.float32)
        for first, end in (np.array(self._ranges) - start).clip(0, len(weight)).tolist():
            if first < end:
                logits[:, first:end] = weight.some_outputs(x, first, end, torch.float32)
        return logits if bias is None else logits + bias


class LikelyTokens:
    def __init__(self, network: nn.Module, size: int) -> None:
        """`size` is the target's vocabulary. A head that has a smaller one of its own is left."""
        heads = (each for each in network.modules() if isinstance(each, ParallelLMHead))
        self._heads: list[Any] = [head for head in heads if head.org_vocab_size == size]
        self._size, self.is_used = size, size >= _LEAST_TOKENS

    @contextmanager
    def after(self, recent: np.ndarray) -> Iterator[None]:
        """Gives the unlikely tokens logits of -inf within the block."""
        methods = {head: head.quant_method for head in self._heads if self.is_used}
        for head in methods:
            head.quant_method = _SomeTokens(likely_ranges(recent, self._size))
        try:
            yield
        finally:
            for head, method in methods.items():
                head.quant_method = method
