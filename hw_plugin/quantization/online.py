"""Quantizes each layer as soon as it has loaded, so that the model is never whole in floats."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    ReplicatedLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from hw_plugin.layers.experts import HwExpertsMethod
from hw_plugin.layers.linear import PackedLinearMethod, PackedWeight, hold_quantized
from hw_plugin.native import ops


class _Deferred:
    """vLLM gives such a layer memory only once all of its weights have come."""

    uses_meta_device = True

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        with torch.device("meta"):
            super().create_weights(layer, *args, **kwargs)  # type: ignore[misc]
        initialize_online_processing(layer)


@register_weight_loader_v2_supported_method
class OnlineLinearMethod(_Deferred, PackedLinearMethod):
    bits: int

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM calls this again when the whole model has loaded.
        if not isinstance(weight := layer.weight, PackedWeight):
            hold_quantized(layer, ops.pack(weight.data, bits=self.bits), weight.shape, weight.dtype)


class OnlineExpertsMethod(_Deferred, HwExpertsMethod):
    pass


def method_for(layer: Any, bits: int) -> Any:
    method: OnlineExpertsMethod | OnlineLinearMethod
    # Latent attention multiplies by the transpose of this one, across the groups that share scales.
    if getattr(layer, "prefix", "").endswith(".kv_b_proj"):
        return UnquantizedLinearMethod()
    if isinstance(layer, RoutedExperts):
        method = OnlineExpertsMethod(layer.moe_config)
    # Replicated layers are routers and heads: small, and easily swayed.
    elif isinstance(layer, LinearBase) and not isinstance(layer, ReplicatedLinear):
        method = OnlineLinearMethod()
    else:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
    method.bits = bits
    return method
