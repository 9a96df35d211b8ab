"""LoRA's products on our kernel. None branches on the batch, so one graph serves any mix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.lora.layers import LoRAMapping, VocabParallelEmbeddingWithLoRA
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

from hw_plugin.config import releases
from hw_plugin.config.subclassing import extend
from hw_plugin.native import ops


def _multiply(out: Tensor, x: Tensor, stack: Tensor, indices: Tensor, **options: Any) -> None:
    """Multiplies each row by its adapter's matrix. `stack` is [adapters, 1, outputs, inputs]."""
    out, x = out.view(-1, out.shape[-1]), x.reshape(-1, x.shape[-1])
    ops.multiply_by_index(out, x, stack[:, 0], indices[: len(x)], **options)


def _add(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float, indices: Tensor) -> None:
    low = x.new_empty((*x.shape[:-1], a.shape[2]), dtype=torch.float32)
    _multiply(low, x, a, indices, scale=scale)
    _multiply(y, low, b, indices, add=True)


class _FlatEmbedding(VocabParallelEmbeddingWithLoRA):
    """Flattens the [1, tokens] ids of transformers' models. vLLM would take them for one token,
    and look every row up in the first token's adapter."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten()).unflatten(0, x.shape)


def prepare_model(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbeddingWithLoRA):
            extend(layer, _FlatEmbedding)


class HwPunicaWrapper(PunicaWrapperCPU):
    def update_metadata(
        self,
        mapping: LoRAMapping,
        lora_index_to_id: list[int | None],
        max_loras: int,
        vocab_size: int,
        **_: object,
    ) -> None:
        sizes = releases.lora_metadata_sizes(max_loras, vocab_size)
        self._update_base_metadata(mapping, lora_index_to_id, *sizes)

    def add_shrink(
        self,
        y: tuple[Tensor, ...] | Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        scale: float,
        **_: object,
    ) -> None:
        for part, a in zip(y, lora_a_stacked, strict=True):
            _multiply(part, x, a, self._token_lora_indices, scale=scale)

    def add_expand(
        self,
        y: Tensor,
        x: tuple[Tensor, ...] | Tensor,
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: object,
    ) -> None:
        parts = y.narrow(-1, offset_start, sum(output_slices)).split(list(output_slices), -1)
        for part, low, b in zip(parts, x, lora_b_stacked, strict=True):
            _multiply(part, low, b, self._token_lora_indices, add=add_inputs)

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **_: object
    ) -> None:
        _multiply(y, x, lora_b_stacked, self._token_lora_indices, add=add_inputs)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **_: object,
    ) -> None:
        parts = y.narrow(-1, 0, sum(output_slices)).split(list(output_slices), -1)
        for part, a, b in zip(parts, lora_a_stacked, lora_b_stacked, strict=True):
            _add(part, x, a, b, scale, self._token_lora_indices)

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **_: object,
    ) -> None:
        # The head's padding and the adapter's need not be the same.
        width = min(y.shape[-1], lora_b_stacked.shape[2])
        y, b = y[..., :width], lora_b_stacked[:, :, :width]
        _add(y, x, lora_a_stacked, b, scale, self._sampler_indices)
