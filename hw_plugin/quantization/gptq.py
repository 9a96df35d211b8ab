"""GPTQ checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method

from hw_plugin.quantization import GPTQ, feature, linear_kernels
from hw_plugin.quantization.linear_kernels import unsupported_integers

if TYPE_CHECKING:
    from torch import nn


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    """The parts of a checkpoint's scheme that the kernels cannot take."""
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format")
    if layout in ("marlin", "marlin_24", "bitblas"):
        yield f"the {layout} layout"
    exceptions: list[dict[str, Any]] = [*(config.get("dynamic") or {}).values()]
    for changes in ({}, *exceptions):
        scheme = config | changes
        yield from unsupported_integers(scheme["bits"], scheme["group_size"], True)
        if not scheme.get("sym", True):
            yield "asymmetric weights"
        if scheme.get("desc_act") and scheme["group_size"] != -1:
            yield "activation order (desc_act)"


@register_weight_loader_v2_supported_method
class HwGptqMethod(AutoGPTQLinearMethod):
    """vLLM's own constructor asks whether Marlin, a CUDA kernel, can run."""

    use_batch_invariant = False

    def __init__(self, config: AutoGPTQConfig) -> None:
        self.quant_config = config


class HwGptqConfig(AutoGPTQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # A scheme in a file of its own, and not in config.json, is first seen here.
        feature.check_checkpoint(config | {"quant_method": "gptq"})
        return super().from_config(config)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        return get_linear_quant_method(self, layer, prefix, HwGptqMethod)


@functools.cache
def register() -> None:
    linear_kernels.register()
    for name in GPTQ:
        register_quantization_config(name)(HwGptqConfig)
