"""Quantizes each layer as soon as it has loaded, so that the model is never whole in floats."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    ReplicatedLinear,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.model_loader.reload.layerwise import (
    get_layerwise_info,
    initialize_online_processing,
)

from hw_plugin.config.features import refuse
from hw_plugin.layers.experts import HwExpertsMethod
from hw_plugin.layers.linear import PackedLinearMethod, PackedWeight, hold_quantized
from hw_plugin.native import ops


class _Deferred:
    """vLLM gives such a layer memory only once all of its weights have come."""

    uses_meta_device = True

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        with torch.device("meta"):
            super().create_weights(layer, *args, **kwargs)  # type: ignore[misc]
        self._is_random = get_current_vllm_config().load_config.load_format == "dummy"
        self._prepare_loaders(layer)
        initialize_online_processing(layer)

    def _prepare_loaders(self, layer: Any) -> None:
        pass

    def _check_loaded(self, layer: Any) -> None:
        """What a model copies into a weight by itself is lost, as the weight has no memory yet."""
        lost = not (self._is_random or get_layerwise_info(layer).load_numel)
        what = f"--quantization on a {type(layer).__name__} that no weight was loaded into"
        refuse([(lost, what, "Drop that flag")])


def _route_copies_through_loader(weight: Any) -> None:
    by_expert = weight.weight_loader

    def load(param: torch.Tensor, value: torch.Tensor, *args: object, **kwargs: object) -> object:
        return (
            by_expert(param, value, *args, **kwargs) if args or kwargs else param.data.copy_(value)
        )

    weight.weight_loader = load
    weight.copy_ = lambda value: weight.weight_loader(weight, value)


@register_weight_loader_v2_supported_method
class OnlineLinearMethod(_Deferred, PackedLinearMethod):
    bits: int

    def process_weights_after_loading(self, layer: Any) -> None:
        # vLLM calls this again when the whole model has loaded.
        if not isinstance(weight := layer.weight, PackedWeight):
            self._check_loaded(layer)
            hold_quantized(layer, ops.pack(weight.data, bits=self.bits), weight.shape, weight.dtype)


class OnlineExpertsMethod(_Deferred, HwExpertsMethod):
    def _prepare_loaders(self, layer: Any) -> None:
        if layer.activation.value == "swigluoai":  # gpt-oss copies all of a layer's experts itself.
            for weight in layer.parameters(recurse=False):
                _route_copies_through_loader(weight)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.w13_weight.dim() == 3:
            self._check_loaded(layer)
        super().process_weights_after_loading(layer)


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
