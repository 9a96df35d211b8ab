"""The rotary embeddings that vLLM spells out in torch, and not through its IR operator."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    MRotaryEmbedding,
)

from hw_plugin.native import ops


def frequency_axes(sections: list[int], interleaved: bool) -> Tensor:
    """Returns the axis (time, height or width) of each frequency. `sections` counts each axis's."""
    if not interleaved:
        return torch.arange(len(sections)).repeat_interleave(torch.tensor(sections))
    turns = [(i % 3, i // 3) for i in range(sum(sections))]
    return torch.tensor([axis if turn < sections[axis] else 0 for axis, turn in turns])


class HwMRotaryEmbedding(MRotaryEmbedding):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sections = self.mrope_section
        self._axes = frequency_axes(sections, self.mrope_interleaved) if sections else None

    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        axes = self._axes if positions.dim() == 2 else None
        how = positions, self.head_size, self.cos_sin_cache, self.is_neox_style, axes
        return ops.rotary(query, *how), ops.rotary(key, *how)


class HwDeepseekRotaryEmbedding(DeepseekScalingRotaryEmbedding):
    def forward_oot(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, ...]:
        how = positions, self.head_size, self.cos_sin_cache, self.is_neox_style
        return ops.rotary(query, *how), ops.rotary(key, *how)


@functools.cache
def register() -> None:
    MRotaryEmbedding.register_oot(HwMRotaryEmbedding)
    DeepseekScalingRotaryEmbedding.register_oot(HwDeepseekRotaryEmbedding)
