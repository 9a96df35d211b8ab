"""AWQ checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import (
    AutoAWQConfig,
    AutoAWQLinearMethod,
    AutoAWQMarlinLinearMethod,
)

from hw_plugin.quantization import AWQ, feature, linear_kernels
from hw_plugin.quantization.linear_kernels import unsupported_integers

if TYPE_CHECKING:
    from torch import nn


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    """The parts of a checkpoint's scheme that the kernels cannot take."""
    bits = config.get("bits", config.get("w_bit", 4))
    yield from unsupported_integers(
        bits, config.get("group_size", config.get("q_group_size")), False
    )
    if not config.get("zero_point", True):
        yield "no zero points"
    if (version := str(config.get("version", "gemm")).lower()) != "gemm":
        yield f"the {version} layout"


@register_weight_loader_v2_supported_method
class HwAwqMethod(AutoAWQMarlinLinearMethod):
    """vLLM's own constructor asks whether Marlin, a CUDA kernel, can run."""

    def __init__(self, config: AutoAWQConfig) -> None:
        self.quant_config = config


class HwAwqConfig(AutoAWQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        feature.check_checkpoint(config | {"quant_method": "awq"})
        return super().from_config(config)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        return HwAwqMethod(self) if isinstance(method, AutoAWQLinearMethod) else method


@functools.cache
def register() -> None:
    linear_kernels.register()
    for name in AWQ:
        register_quantization_config(name)(HwAwqConfig)
