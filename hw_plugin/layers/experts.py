"""Mixture-of-experts layers on packed weights."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from hw_plugin.config.features import refuse
from hw_plugin.config.model import halves_weights
from hw_plugin.config.subclassing import extend
from hw_plugin.layers import routing
from hw_plugin.layers.feature import OTHER_MODEL
from hw_plugin.layers.linear import PackedWeight, pack_stack
from hw_plugin.native import ops, pages
from hw_plugin.native.described import Activation
from hw_plugin.native.ops import Gating

# Runs the experts of the layer with this name, whichever data-parallel ranks hold them.
AcrossRanks = Callable[[Tensor, Tensor, Tensor, str], Tensor]

_FUNCTIONS = {
    "silu": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_tanh": Activation.GELU_TANH,
    "relu2": Activation.RELU2,
}


def _gating(layer: RoutedExperts) -> Gating:
    name, limit = layer.activation.value, layer.swiglu_limit
    if name == "swigluoai":
        return Gating(Activation.SILU, limit=7.0, offset=1.0, sharpness=1.702)
    if name == "swiglustep":
        return Gating(Activation.SILU, limit=float(limit or 7), limit_after=True)
    if name == "swigluoai_uninterleave":
        offset, sharpness = float(layer.swiglu_beta or 0), float(layer.swiglu_alpha or 1)
        return Gating(Activation.SILU, True, float(limit or math.inf), offset, sharpness)
    function = name.removesuffix("_no_mul")
    refuse([(function not in _FUNCTIONS, f"experts with the activation {name}", OTHER_MODEL)])
    return Gating(_FUNCTIONS[function], layer.activation.is_gated, float(limit or math.inf))


def alternates_rows(layer: RoutedExperts) -> bool:
    """Tells whether the experts' gate and up projections are in alternate rows, as in gpt-oss."""
    return layer.activation.value == "swigluoai"


def _gates_first(rows: Tensor) -> None:
    for expert in rows:
        expert.copy_(torch.cat([expert[0::2], expert[1::2]]))


class HwExpertsMethod(UnquantizedFusedMoEMethod):
    is_monolithic = True  # The routing is ours too.
    route: routing.Route
    across_ranks: AcrossRanks
    # Given the number of tokens. A layer with LoRA sets it.
    adapters: Callable[[int], ops.ExpertAdapters] | None = None

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        self._gating = _gating(layer)
        self._halve = halves_weights(get_current_vllm_config().model_config)
        super().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        if alternates_rows(layer) and self.moe.has_bias:
            _gates_first(layer.w13_bias.data)
        for name in ("w13_weight", "w2_weight"):
            # Quantized weights were packed as they loaded.
            if not isinstance(weight := getattr(layer, name), PackedWeight):
                if name == "w13_weight" and alternates_rows(layer):
                    _gates_first(weight.data)
                setattr(layer, name, PackedWeight(weight, pack_stack(weight.data, self._halve)))
                weight.data = weight.new_empty(0)
                pages.give_back_freed()

    def run_own_experts(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        up, *second = (part.packed for part in layer.w13_weight.parts)
        biases = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else (None, None)
        down, inner = layer.w2_weight.packed, layer.intermediate_size_per_partition
        each = layer.top_k // ids.shape[1]  # A token's rows, if each choice has one of its own.
        adapters = self.adapters(len(x) // each) if self.adapters else None
        ups, local = next(iter(second), None), layer.expert_map
        return ops.experts(
            x, up, down, inner, weights, ids, self._gating, local, biases, ups, adapters
        )

    def apply_monolithic(
        self,
        layer: Any,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        weights, ids = self.route(x, router_logits)
        if not layer.apply_router_weight_on_input:
            return self._run(layer, x, weights, ids)
        # Each choice has an input of its own, so it is run as a token of its own.
        scaled = (x.unsqueeze(1) * weights.unsqueeze(2)).to(x.dtype)
        ones = torch.ones_like(weights).view(-1, 1)
        out = self._run(layer, scaled.flatten(0, 1), ones, ids.reshape(-1, 1))
        return out if layer.top_k == 1 else out.view(scaled.shape).sum(1)

    def _run(self, layer: RoutedExperts, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if self.moe.dp_size > 1:
            return self.across_ranks(x, weights, ids, layer.layer_name)
        return self.run_own_experts(layer, x, weights, ids)


class _TraceableRunner(MoERunner):
    """vLLM's runner of an MoE layer, without the two steps that a graph could not record."""

    def _enter_directly(
        self, x: Tensor, logits: Tensor, shared: Tensor | None, ids: Tensor | None, *_: object
    ) -> object:
        """Bypasses vLLM's opaque entry operator, which would break the graph in every layer."""
        return self._forward_impl(x, logits, shared, ids)

    # A property, because vLLM keeps its own entry in an attribute of the instance.
    _forward_entry = property(lambda self: self._enter_directly)

    def _sequence_parallel_context(self) -> contextlib.AbstractContextManager[None]:
        """Does nothing. vLLM's reads each rank's token count for a dispatch that we do instead."""
        return contextlib.nullcontext()


class _RoutedByTransformers(nn.Module):
    """The runner of transformers' experts, without the opaque operator that passes their ids."""

    def forward(
        self: Any, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor, **_: Any
    ) -> Any:
        self._moe_state.topk_ids = topk_ids.to(torch.int32)
        return self._forward_super(hidden_states, topk_weights.float())


def prepare_model(model: nn.Module, across_ranks: AcrossRanks) -> None:
    """Makes the MoE layers traceable and sets their routing. Call it after the weights load."""
    for module in model.modules():
        if isinstance(module, MoERunner):
            extend(module, _TraceableRunner)
            if type(module).__name__ == "TransformersMoERunner":
                extend(module, _RoutedByTransformers)
            method = cast(HwExpertsMethod, module.routed_experts.quant_method)
            method.route = routing.route_of(module.router, module.routed_experts)
            method.across_ranks = across_ranks


@functools.cache
def register() -> None:
    UnquantizedFusedMoEMethod.register_oot(HwExpertsMethod)
