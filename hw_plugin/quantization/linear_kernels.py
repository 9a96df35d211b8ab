"""vLLM loads and shards a published checkpoint, and hands each layer to one of these kernels."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import (
    MPLinearKernel,
    register_linear_kernel,
)
from vllm.platforms.interface import PlatformEnum

from hw_plugin import Refusal
from hw_plugin.config import releases
from hw_plugin.layers.linear import PackedLinearMethod, hold_quantized
from hw_plugin.native import formats, ops


def unsupported_integers(bits: int, group: int | None, symmetric: bool) -> Iterator[str]:
    if bits not in (4, 8):
        yield f"{bits}-bit weights"
    if bits == 8 and not symmetric:
        yield "asymmetric 8-bit weights"
    if group and group != -1 and group % formats.named("int4").step_inputs:
        yield f"groups of {group}"


def _unpack_words(words: Tensor, bits: int) -> Tensor:
    """The codes in int32 words that hold them along the last dimension, lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def _replace(layer: Any, codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> None:
    packed = ops.pack_quantized(codes, scales, zeros, bits)
    for name in layer._parameters.keys() - {"bias"}:
        delattr(layer, name)
    hold_quantized(layer, packed, codes.shape, layer.params_dtype)


class _Kernel:
    """The format's module has already refused the schemes that these cannot take."""

    apply_weights = PackedLinearMethod.apply

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: object) -> tuple[bool, None]:
        return True, None


class HwWeightOnlyKernel(_Kernel, MPLinearKernel):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def process_weights_after_loading(self, layer: Any) -> None:
        inputs, outputs = self.config.partition_weight_shape
        group, bits = self.config.group_size, self.config.weight_type.size_bits
        if group > 0 and inputs % group:
            raise Refusal(
                f"A layer's {inputs} inputs on this rank are not whole groups of {group}. "
                "Lower --tensor-parallel-size."
            )
        words, scales, zeros = self._get_weight_params(layer)
        if self.w_q_name == "qweight":  # GPTQ and AWQ put the outputs last.
            words, scales = words.T, scales.T
        zeros = (
            _unpack_words(zeros.T, bits).T[:outputs]
            if self.config.zero_points and zeros is not None
            else None
        )
        _replace(layer, _unpack_words(words, bits)[:, :inputs], scales, zeros, bits)


class HwInt8Kernel(_Kernel, releases.int8_kernel_base()):  # type: ignore[misc]
    """Ignores the checkpoint's scales for activations. Ours, one for each group, are finer."""

    def process_weights_after_loading(self, layer: Any) -> None:
        scales = layer.weight_scale.data
        if not self.config.is_channelwise:
            scales = scales.repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
        _replace(layer, layer.weight.data.view(torch.uint8) ^ 128, scales, None, 8)


@functools.cache
def register() -> None:
    register_linear_kernel(HwWeightOnlyKernel, PlatformEnum.OOT, "mp")
    register_linear_kernel(HwInt8Kernel, PlatformEnum.OOT, "int8")
