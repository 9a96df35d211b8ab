"""The model's kernels as functions of tensors. kernels/ops/ says what each computes."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from hw_plugin.native.library import call

PANEL = 16
MAX_HEAD_SIZE = 512


class Activation(IntEnum):
    SILU = 0
    GELU = 1
    GELU_TANH = 2
    QUICK_GELU = 3
    RELU = 4
    RELU2 = 5
    TANH = 6
    SIGMOID = 7
    COS = 8
    SIN = 9


class Arithmetic(IntEnum):
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def packed_shape(weight: Tensor) -> tuple[int, int, int]:
    outputs, inputs = weight.shape
    group = 2 if weight.dtype == torch.bfloat16 else 1
    return -(-outputs // PANEL), -(-inputs // group), PANEL * group


def pack(weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Lays an [outputs, inputs] weight out in the order that `linear` reads it."""
    out = weight.new_empty(packed_shape(weight)) if out is None else out
    call("pack", out, _dense_rows(weight))
    return out


def packed_rows(packed: Tensor, shape: tuple[int, ...], ids: Tensor) -> Tensor:
    """weight[ids], for the weight of `shape` that was packed."""
    out = packed.new_empty((ids.numel(), shape[1]))
    call("packed_rows", out, packed, ids.reshape(-1), shape[0])
    return out.view(*ids.shape, shape[1])


def shard_rows(packed: Tensor, width: int, ids: Tensor, first: int, count: int) -> Tensor:
    """As packed_rows, of a table's rows [first, first + count). Other ids give zeros."""
    out = packed.new_empty((ids.numel(), width))
    call("shard_rows", out, packed, ids.reshape(-1), first, count)
    return out.view(*ids.shape, width)


def linear(
    x: Tensor,
    packed: Tensor,
    outputs: int,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if x.dim() != 2:
        flat = linear(x.reshape(-1, x.shape[-1]), packed, outputs, bias, dtype)
        return flat.view(*x.shape[:-1], outputs)
    out = x.new_empty((x.shape[0], outputs), dtype=dtype)
    call("linear", out, _dense_rows(x), packed, bias)
    return out


def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    out = x.new_empty(x.shape)
    call("norm", out, None, _dense_rows(x), None, weight, None, float(epsilon), False)
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The norm of x + residual, and that sum."""
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    x, residual = _dense_rows(x), _dense_rows(residual)
    call("norm", out, total, x, residual, weight, None, float(epsilon), False)
    return out, total


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    out = x.new_empty(x.shape)
    call("norm", out, None, _dense_rows(x), None, weight, bias, float(epsilon), True)
    return out


def rotary(x: Tensor, positions: Tensor, head_size: int, table: Tensor, neox: bool) -> Tensor:
    heads = _dense_rows(x).reshape(positions.numel(), -1, head_size)
    out = x.new_empty(heads.shape)
    call("rotary", out, heads, positions.reshape(-1), table, neox)
    return out.view(x.shape)


def activation(x: Tensor, function: Activation, gated: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape)
    call(
        "activation", out, _dense_rows(x), gated if gated is None else _dense_rows(gated), function
    )
    return out


def write_kv(cache: Tensor, key: Tensor, value: Tensor, slots: Tensor) -> None:
    call("write_kv", cache, _dense_rows(key), _dense_rows(value), slots)


def copy_kv(caches: Sequence[Tensor], chunk: Tensor, slots: Tensor, into_cache: bool) -> None:
    """`chunk` is [key or value, layers, tokens, heads * head size]."""
    for layer, cache in enumerate(caches):
        call("copy_kv", cache, chunk, layer, slots, into_cache)


def attention(
    out: Tensor,
    query: Tensor,
    cache: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    *,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    batch = query_starts, lengths, block_table
    options = slopes, sinks, float(scale), float(soft_cap or 0), window or 0
    call("attention", out, _dense_rows(query), cache, *batch, *options)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """Non-causal, over [tokens, heads, size], within each of the sequences that the starts mark."""
    tokens, heads, size = key.shape
    block = key.new_empty((1, heads, tokens, 2 * size))
    for half, source in zip(block[0].transpose(0, 1).chunk(2, -1), (key, value), strict=True):
        call("copy", half, _dense_rows(source))
    out = query.new_empty(query.shape)
    starts = query_starts, key_starts
    call("packed_attention", out, _dense_rows(query), block, *starts, float(scale), window or 0)
    return out


def sample(
    logits: Tensor,
    requests: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    *,
    divide: bool = True,
    mask: bool = False,
) -> Tensor:
    out = torch.empty(logits.shape[0], dtype=torch.int64)
    call("sample", out, logits, requests, temperature, seeds, positions, top_k, top_p, divide, mask)
    return out
