"""Mixture-of-experts layers on packed weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from hw_plugin import Refusal
from hw_plugin.config import default_dtype
from hw_plugin.config.subclassing import extend
from hw_plugin.layers.linear import stored_type
from hw_plugin.native import formats, ops, pages
from hw_plugin.native.formats import Format, Packed
from hw_plugin.native.ops import Activation

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import RoutedExperts

_ACTIVATIONS = {"silu": Activation.SILU, "gelu": Activation.GELU, "gelu_tanh": Activation.GELU_TANH}


def _check(layer: RoutedExperts) -> None:
    lacking = {
        f"the activation {layer.activation.value}": layer.activation.value not in _ACTIVATIONS,
        f"{layer.scoring_func} scores": layer.scoring_func != "softmax",
        "grouped routing": layer.use_grouped_topk,
        "a routing function of their own": layer.custom_routing_function
        or layer.hash_indices_table is not None,
        "a routing bias": layer.e_score_correction_bias is not None,
        "scaled routing weights": layer.routed_scaling_factor != 1,
        "routing weights on the input": layer.apply_router_weight_on_input,
        "biases": layer.moe_config.has_bias,
        "a clamped activation": layer.swiglu_limit is not None,
    }
    if found := [name for name, hit in lacking.items() if hit]:
        raise Refusal(
            f"vllm-hw-plugin cannot run experts with {', '.join(found)}. "
            "Choose a model that routes by softmax and top-k, such as Granite, Mixtral or Qwen3."
        )


class HwExpertsMethod(UnquantizedFusedMoEMethod):
    is_monolithic = True  # The routing is ours too.
    bits: int | None = None
    across_ranks: Callable[..., Tensor]

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        _check(layer)
        self._halve = default_dtype.halves_weights(get_current_vllm_config().model_config)
        super().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.w13_weight.dim() == 3:  # A quantized layer comes here twice.
            self._formats = self._pack(layer.w13_weight), self._pack(layer.w2_weight)

    def _pack(self, parameter: Tensor) -> Format:
        """Replaces the data of a parameter that stacks one matrix for each expert."""
        format = formats.choose(stored_type(parameter, self._halve), self.bits)
        shape, dtype = format.spec(*parameter.shape[1:])
        (stack,) = pages.allocate_all([((len(parameter), *shape), dtype)])
        for expert, target in enumerate(stack):
            ops.pack(parameter.data[expert], Packed(target, format))
        parameter.data = stack
        pages.give_back_freed()
        return format

    def apply_monolithic(
        self,
        layer: Any,
        x: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
    ) -> Tensor:
        run = self.across_ranks if self.moe.dp_size > 1 else ops.experts
        chosen = ops.route(router_logits, layer.top_k, layer.renormalize)
        up, down = map(Packed, (layer.w13_weight, layer.w2_weight), self._formats)
        inner, function = (
            layer.intermediate_size_per_partition,
            _ACTIVATIONS[layer.activation.value],
        )
        return run(x, up, down, inner, *chosen, function, layer.expert_map)


class _TraceableRunner(MoERunner):
    """vLLM's runner of an MoE layer, without the two steps that a graph could not record."""

    def _enter_directly(
        self, x: Tensor, logits: Tensor, shared: Tensor | None, ids: Tensor | None, *_: object
    ) -> object:
        """vLLM enters through an opaque operator, which would break the graph in every layer."""
        return self._forward_impl(x, logits, shared, ids)

    # A property, because vLLM keeps its own entry in an attribute of the instance.
    _forward_entry = property(lambda self: self._enter_directly)

    def _sequence_parallel_context(self) -> contextlib.AbstractContextManager[None]:
        """vLLM reads every rank's token count in Python, for a dispatch that we do ourselves."""
        return contextlib.nullcontext()


def prepare_model(model: nn.Module, across_ranks: Callable[..., Tensor]) -> None:
    """Once its weights have loaded. `across_ranks` replaces ops.experts under data parallelism."""
    for module in model.modules():
        if isinstance(module, MoERunner):
            extend(module, _TraceableRunner)
        if isinstance(method := getattr(module, "quant_method", None), HwExpertsMethod):
            method.across_ranks = across_ranks


@functools.cache
def register() -> None:
    UnquantizedFusedMoEMethod.register_oot(HwExpertsMethod)
