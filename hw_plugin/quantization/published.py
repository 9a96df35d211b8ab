"""compressed-tensors, GPTQ and AWQ: vLLM loads and shards them, and hands them to these kernels."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import (
    Int8ScaledMMLinearKernel,
    MPLinearKernel,
    register_linear_kernel,
)
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.auto_awq import (
    AutoAWQConfig,
    AutoAWQLinearMethod,
    AutoAWQMarlinLinearMethod,
)
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, AutoGPTQLinearMethod
from vllm.model_executor.layers.quantization.utils.gptq_utils import get_linear_quant_method
from vllm.platforms.interface import PlatformEnum

from hw_plugin import Refusal, support
from hw_plugin.layers.linear import PackedLinearMethod, hold_quantized
from hw_plugin.quantization import AWQ, GPTQ, records


def _replace(layer: Any, codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> None:
    packed = records.from_codes(codes, scales, zeros, bits)
    for name in layer._parameters.keys() - {"bias"}:
        delattr(layer, name)
    hold_quantized(layer, packed, codes.shape, layer.params_dtype)


class _Kernel:
    """support.py has already refused the schemes that these cannot take."""

    apply_weights = PackedLinearMethod.apply

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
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
        zeros = records.unpack_words(zeros.T, bits).T[:outputs] if self.config.zero_points else None
        _replace(layer, records.unpack_words(words, bits)[:, :inputs], scales, zeros, bits)


class HwInt8Kernel(_Kernel, Int8ScaledMMLinearKernel):
    """Ignores the checkpoint's scales for activations. Ours, one for each group, are finer."""

    def process_weights_after_loading(self, layer: Any) -> None:
        scales = layer.weight_scale.data
        if not self.config.is_channelwise:
            scales = scales.repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
        _replace(layer, layer.weight.data.view(torch.uint8) ^ 128, scales, None, 8)


# vLLM's own two constructors ask whether Marlin, a CUDA kernel, can run.
@register_weight_loader_v2_supported_method
class HwGptqMethod(AutoGPTQLinearMethod):
    use_batch_invariant = False

    def __init__(self, config: Any) -> None:
        self.quant_config = config


@register_weight_loader_v2_supported_method
class HwAwqMethod(AutoAWQMarlinLinearMethod):
    def __init__(self, config: Any) -> None:
        self.quant_config = config


class HwGptqConfig(AutoGPTQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # A scheme in a file of its own, and not in config.json, is first seen here.
        support.check_checkpoint(config | {"quant_method": "gptq"})
        return super().from_config(config)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return get_linear_quant_method(self, layer, prefix, HwGptqMethod)


class HwAwqConfig(AutoAWQConfig):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        support.check_checkpoint(config | {"quant_method": "awq"})
        return super().from_config(config)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        return HwAwqMethod(self) if isinstance(method, AutoAWQLinearMethod) else method


@functools.cache
def register() -> None:
    register_linear_kernel(HwWeightOnlyKernel, PlatformEnum.OOT, "mp")
    register_linear_kernel(HwInt8Kernel, PlatformEnum.OOT, "int8")
    for names, config in ((GPTQ, HwGptqConfig), (AWQ, HwAwqConfig)):
        for name in names:
            register_quantization_config(name)(config)
