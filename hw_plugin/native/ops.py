"""The model's kernels as functions of tensors. kernels/ops/ says what each computes."""

from collections.abc import Sequence
from enum import IntEnum

import torch
from torch import Tensor

from hw_plugin.native import formats
from hw_plugin.native.formats import Packed
from hw_plugin.native.library import call

MAX_HEAD_SIZE = 512
# What `sample` gives in place of a token: every logit is -inf, or one is NaN or +inf.
ALL_BANNED, NOT_FINITE = -1, -2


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


def pack(weight: Tensor, out: Packed | None = None, bits: int | None = None) -> Packed:
    """Lays an [outputs, inputs] weight out as `linear` reads it.

    It takes the format of `out`. Without one it keeps its type, or is quantized to `bits`.
    """
    if out is None:
        format = formats.choose(weight.dtype, bits)
        out = Packed(weight.new_empty(format.spec(*weight.shape)[0], dtype=format.dtype), format)
    call("pack", *out.arguments(), _dense_rows(weight))
    return out


def pack_quantized(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Packed:
    """Lays out weights that stand for (code - zero) * scale, and keeps all three.

    `codes` is [outputs, inputs]. The others are [outputs, groups], for one group or for groups
    that are multiples of ours. With no `zeros`, the zero is the middle code, as always at 8 bits.
    """
    format = formats.choose(codes.dtype, bits)
    out = Packed(codes.new_empty(format.spec(*codes.shape)[0]), format)
    call("pack_quantized", *out.arguments(), _dense_rows(codes), scales.float().contiguous(), zeros)
    return out


def packed_rows(
    packed: Packed, shape: tuple[int, ...], ids: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """weight[ids], for the weight of `shape` that was packed. A quantized one needs a `dtype`."""
    out = packed.data.new_empty((ids.numel(), shape[1]), dtype=dtype)
    call("packed_rows", out, *packed.arguments(), ids.reshape(-1), shape[0])
    return out.view(*ids.shape, shape[1])


def shard_rows(
    packed: Packed,
    width: int,
    ids: Tensor,
    first: int,
    count: int,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As packed_rows, of a table's rows [first, first + count). Other ids give zeros."""
    out = packed.data.new_empty((ids.numel(), width), dtype=dtype)
    call("shard_rows", out, *packed.arguments(), ids.reshape(-1), first, count)
    return out.view(*ids.shape, width)


def linear(
    x: Tensor,
    packed: Packed,
    outputs: int,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if x.dim() != 2:
        flat = linear(x.reshape(-1, x.shape[-1]), packed, outputs, bias, dtype)
        return flat.view(*x.shape[:-1], outputs)
    out = x.new_empty((x.shape[0], outputs), dtype=dtype)
    call("linear", out, _dense_rows(x), *packed.arguments(), bias)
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
    causal: bool = True,
) -> None:
    batch = query_starts, lengths, block_table
    options = slopes, sinks, float(scale), float(soft_cap or 0), window or 0, causal
    call("attention", out, _dense_rows(query), cache, *batch, *options)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    scale: float,
    window: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Non-causal, over [tokens, heads, size], within each of the sequences that the starts mark."""
    tokens, heads, size = key.shape
    block = key.new_empty((1, heads, tokens, 2 * size))
    for half, source in zip(block[0].transpose(0, 1).chunk(2, -1), (key, value), strict=True):
        call("copy", half, _dense_rows(source))
    out = query.new_empty(query.shape) if out is None else out
    starts = query_starts, key_starts
    call("packed_attention", out, _dense_rows(query), block, *starts, float(scale), window or 0)
    return out


def multiply_by_index(
    out: Tensor, x: Tensor, weights: Tensor, indices: Tensor, scale: float = 1, add: bool = False
) -> None:
    """out[t] = scale * weights[indices[t]] @ x[t], or += that. A negative index counts as zeros."""
    call("multiply_by_index", out, _dense_rows(x), weights, indices, float(scale), add)


def route(logits: Tensor, count: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """The softmax weights and the ids of each token's `count` likeliest experts."""
    weights = logits.new_empty((len(logits), count), dtype=torch.float32)
    ids = logits.new_empty(weights.shape, dtype=torch.int32)
    call("route", weights, ids, _dense_rows(logits), renormalize)
    return weights, ids


def experts(
    x: Tensor,
    up: Packed,
    down: Packed,
    inner: int,
    weights: Tensor,
    ids: Tensor,
    function: Activation,
    expert_map: Tensor | None = None,
) -> Tensor:
    """`up` and `down` stack the local experts' weights.

    `expert_map` maps an expert's id to its index in them, or to -1 if another rank holds it.
    """
    out = x.new_empty(x.shape)
    stacks = *up.arguments(), *down.arguments()
    call("experts", out, _dense_rows(x), *stacks, inner, weights, ids, expert_map, function)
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
