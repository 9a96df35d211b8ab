"""The kernels of layers that carry a state from token to token. kernels/isa.h has the equations."""

from typing import NamedTuple

import torch
from torch import Tensor

from hw_plugin.native.described import Rule
from hw_plugin.native.library import call


class Sequences(NamedTuple):
    """A step's requests. One that has no earlier tokens starts from a state of zeros."""

    starts: Tensor  # [requests + 1], among the step's tokens.
    lengths: Tensor  # [requests], with the tokens of earlier steps.
    # [requests, columns]. The first says which of the layer's states is each one's. If a request
    # has no more tokens than there are columns, column i gets its state after i of them.
    blocks: Tensor


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, sequences: Sequences, silu: bool
) -> Tensor:
    """Convolves causally along the tokens, into float32. `weight` is [taps, channels]."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    call("convolve", out, x, weight, bias, state, *sequences, silu)
    return out


def scan(
    rule: Rule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    time: Tensor,
    time_bias: Tensor,
    rate: Tensor,
    extra: Tensor,
    state: Tensor,
    sequences: Sequences,
    beta_scale: float = 1.0,
) -> Tensor:
    """Runs the recurrence, into float32. `state` is [blocks, heads, ...], in the kernel's order."""
    out = value.new_empty(value.shape, dtype=torch.float32)
    parameters = time, time_bias, rate, extra
    call(
        "scan", out, rule, query, key, value, *parameters, state.flatten(2), *sequences, beta_scale
    )
    return out
