"""Mixture-of-experts layers on packed weights."""

import contextlib
import functools
from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from hw_plugin import Refusal, default_dtype
from hw_plugin.layers.linear import stored_type
from hw_plugin.native import ops, pages
from hw_plugin.native.ops import Activation
from hw_plugin.parallel import lockstep

_ACTIVATIONS = {"silu": Activation.SILU, "gelu": Activation.GELU, "gelu_tanh": Activation.GELU_TANH}


def _check(layer: Any) -> None:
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

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        _check(layer)
        self._halve = default_dtype.halves_weights(get_current_vllm_config().model_config)
        super().create_weights(layer, *args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        for parameter in (layer.w13_weight, layer.w2_weight):
            if parameter.dim() == 3:  # A quantized layer comes here twice.
                stored = stored_type(parameter, self._halve)
                shape, dtype = ops.packed_spec(parameter[0], self.bits, stored)
                (stack,) = pages.allocate_all([((len(parameter), *shape), dtype)])
                for expert, target in enumerate(stack):
                    ops.pack(parameter.data[expert], target)
                parameter.data = stack
                pages.give_back_freed()

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        run = lockstep.experts if self.moe.dp_size > 1 else ops.experts
        chosen = ops.route(router_logits, layer.top_k, layer.renormalize)
        stacks = layer.w13_weight, layer.w2_weight, layer.intermediate_size_per_partition
        return run(x, *stacks, *chosen, _ACTIVATIONS[layer.activation.value], layer.expert_map)


def _forward_entry(runner: Any, x: Tensor, logits: Tensor, shared: Any, ids: Any, *_: Any) -> Any:
    return runner._forward_impl(x, logits, shared, ids)


def prepare_model(model: nn.Module) -> None:
    """Once its weights have loaded."""
    runner: Any
    for runner in model.modules():
        if isinstance(runner, MoERunner):
            # vLLM's entry is an opaque operator, which would break the graph in every layer.
            runner._forward_entry = functools.partial(_forward_entry, runner)
            # It reads every rank's token count in Python, for a dispatch that we do ourselves.
            runner._sequence_parallel_context = contextlib.nullcontext


@functools.cache
def register() -> None:
    UnquantizedFusedMoEMethod.register_oot(HwExpertsMethod)
