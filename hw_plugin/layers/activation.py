"""vLLM's activation layers, as out-of-tree subclasses."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers import activation as layers

from hw_plugin.native import ops
from hw_plugin.native.described import Activation

Forward = Callable[[Any, Tensor], Tensor]


def _plain(function: Activation) -> Forward:
    return lambda layer, x: ops.activation(x, function)


def _silu_and_mul(layer: nn.Module, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return ops.activation(gate, Activation.SILU, up)


def _mul_and_silu(layer: nn.Module, x: Tensor) -> Tensor:
    up, gate = x.chunk(2, dim=-1)
    return ops.activation(gate, Activation.SILU, up)


def _gelu_and_mul(layer: nn.Module, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    function = Activation.GELU_TANH if layer.approximate == "tanh" else Activation.GELU
    return ops.activation(gate, function, up)


FORWARDS: dict[Any, Forward] = {
    layers.SiluAndMul: _silu_and_mul,
    layers.MulAndSilu: _mul_and_silu,
    layers.GeluAndMul: _gelu_and_mul,
    layers.GELU: _plain(Activation.GELU),
    layers.GELUTanh: _plain(Activation.GELU_TANH),
    layers.NewGELU: _plain(Activation.GELU_TANH),
    layers.FastGELU: _plain(Activation.GELU_TANH),
    layers.QuickGELU: _plain(Activation.QUICK_GELU),
    layers.ReLUSquaredActivation: _plain(Activation.RELU2),
}


@functools.cache
def register() -> None:
    for layer, forward in FORWARDS.items():
        layer.register_oot(type(f"Hw{layer.__name__}", (layer,), {"forward_oot": forward}))
