"""The model's kernels as functions of tensors. kernels/ops/ says what each computes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hw_plugin.native import formats, quantized
from hw_plugin.native.described import Activation
from hw_plugin.native.formats import Packed, Part
from hw_plugin.native.library import call

MAX_HEAD_SIZE = 576
# What `sample` gives in place of a token: every logit is -inf, or one is NaN or +inf.
ALL_BANNED, NOT_FINITE = -1, -2


class Gating(NamedTuple):
    """An expert computes function(min(gate, limit)) * (clamp(up, -limit, limit) + offset)."""

    function: Activation
    gated: bool = True  # If not, there is no `up`.
    limit: float = math.inf
    offset: float = 0.0
    sharpness: float = 1.0  # For SiLU alone: x * sigmoid(sharpness * x).
    limit_after: bool = False  # The limit is on the function's result, and not on the gate.


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def pack(weight: Tensor, out: Packed | None = None, bits: int | None = None) -> Packed:
    """Lays an [outputs, inputs] weight out as `linear` reads it.

    It takes the format of `out`. Without one it keeps its type, or is quantized to `bits`.
    """
    if out is None:
        format = formats.choose(weight.dtype, bits)
        out = Packed(weight.new_empty(format.spec(*weight.shape)[0], dtype=format.dtype), format)
    if out.format.name.startswith("int"):
        out.data.zero_()
        quantized.write(out, 0, quantized.quantize(weight, int(out.format.name[-1])))
    else:
        call("pack", *out.arguments(), _dense_rows(weight))
    return out


def packed_rows(
    packed: Packed, shape: tuple[int, ...], ids: Tensor, dtype: torch.dtype | None = None
) -> Tensor:
    """Returns weight[ids] from a packed weight of `shape`. A quantized one needs a `dtype`."""
    order, scales = packed.order, packed.input_scales
    is_plain = order is None and scales is None
    inputs = shape[1] if order is None else len(order)
    out = packed.data.new_empty((ids.numel(), inputs), dtype=dtype if is_plain else torch.float32)
    call("packed_rows", out, *packed.arguments(), ids.reshape(-1), shape[0])
    if scales is not None:
        out = out * scales
    if order is not None:
        out = out[:, order.argsort()[-shape[1] :]]
    return out.to(dtype or out.dtype).view(*ids.shape, shape[1])


def shard_rows(
    packed: Packed,
    width: int,
    ids: Tensor,
    first: int,
    count: int,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Looks ids up in a shard with a table's rows [first, first + count). Others give zeros."""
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
    return linear_in_parts(x, [Part(packed, outputs)], bias, dtype)


def linear_in_parts(
    x: Tensor, parts: Sequence[Part], bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    sizes = [part.outputs for part in parts]
    if x.dim() != 2:
        flat = linear_in_parts(x.reshape(-1, x.shape[-1]), parts, bias, dtype)
        return flat.view(*x.shape[:-1], sum(sizes))
    out, x = x.new_empty((x.shape[0], sum(sizes)), dtype=dtype), _dense_rows(x)
    if len(parts) == 1:
        call("linear", out, x, *parts[0].packed.operands(), bias)
        return out
    biases = [None] * len(parts) if bias is None else bias.split(sizes)
    for part, own_out, own_bias in zip(parts, out.split(sizes, 1), biases, strict=True):
        call("linear", own_out, x, *part.packed.operands(), own_bias)
    return out


def linear_by_head(out: Tensor, x: Tensor, weights: Packed) -> None:
    """Multiplies each head of x, [tokens, heads, size], by its own matrix in `weights`."""
    call("linear_by_head", out, x, *weights.arguments())


def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, dtype: torch.dtype | None = None
) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    call("norm", out, None, _dense_rows(x), None, weight, None, float(epsilon), False)
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Returns the RMS norm of x + residual, and that sum."""
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    x, residual = _dense_rows(x), _dense_rows(residual)
    call("norm", out, total, x, residual, weight, None, float(epsilon), False)
    return out, total


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    out = x.new_empty(x.shape)
    call("norm", out, None, _dense_rows(x), None, weight, bias, float(epsilon), True)
    return out


def normalize(x: Tensor) -> Tensor:
    """Scales each row to a length of 1. A row of zeros stays as it is."""
    size = x.shape[-1]
    return rms_norm(x, torch.full((size,), size**-0.5, dtype=torch.float32), 1e-24 / size)


def segment_means(x: Tensor, lengths: Tensor) -> Tensor:
    """Returns the float32 mean of each of the sequences that lie end to end in x."""
    out = x.new_empty((len(lengths), x.shape[1]), dtype=torch.float32)
    call("segment_means", out, _dense_rows(x), lengths)
    return out


def rotary(
    x: Tensor,
    positions: Tensor,
    head_size: int,
    table: Tensor,
    neox: bool,
    axes: Tensor | None = None,
) -> Tensor:
    """Applies RoPE. With `axes`, as in MRoPE, frequency i follows row axes[i] of the positions."""
    positions = positions.reshape(1, -1) if axes is None else positions
    heads = _dense_rows(x).reshape(positions.shape[1], -1, head_size)
    out = x.new_empty(heads.shape)
    call("rotary", out, heads, positions, table, axes, neox)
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
    """Copies to or from the KV caches. `chunk` is [key or value, layers, tokens, heads * size]."""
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
    visible: Tensor | None = None,
    chosen: Tensor | None = None,
) -> None:
    """Runs paged attention. `visible` is how many keys each token sees, if some see ahead.

    With `chosen`, which comes from `choose_keys`, each token sees only its own choice.
    """
    batch = query_starts, lengths, block_table
    options = slopes, sinks, float(scale), float(soft_cap or 0), window or 0, causal, visible
    call("attention", out, _dense_rows(query), cache, *batch, *options, chosen)


def choose_keys(
    count: int, query: Tensor, weights: Tensor, cache: Tensor, *batch: Tensor
) -> Tensor:
    """Returns the positions of each token's `count` best keys. `batch` is as for `attention`."""
    chosen = query.new_empty((len(query), count), dtype=torch.int32)
    call("choose_keys", chosen, _dense_rows(query), _dense_rows(weights), cache, *batch)
    return chosen


def _as_block(key: Tensor, value: Tensor) -> Tensor:
    """Returns the keys and values copied into the layout of one KV cache block."""
    tokens, heads, size = key.shape
    block = key.new_empty((1, heads, tokens, 2 * size))
    for half, source in zip(block[0].transpose(0, 1).chunk(2, -1), (key, value), strict=True):
        call("copy", half, _dense_rows(source))
    return block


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
    """Attends non-causally over [tokens, heads, size], within the sequences the starts mark."""
    block = _as_block(key, value)
    out = query.new_empty(query.shape) if out is None else out
    starts = query_starts, key_starts
    call("packed_attention", out, _dense_rows(query), block, *starts, float(scale), window or 0)
    return out


class RelativeBias(NamedTuple):
    """An attention bias that depends on the distance between tokens. See kernels/isa.h."""

    buckets: Tensor
    by_query: Tensor
    by_key: Tensor | None = None


def relative_attention(
    out: Tensor, qkv: Sequence[Tensor], starts: Tensor, scale: float, bias: RelativeBias
) -> Tensor:
    """`packed_attention` among one set of tokens, with a bias for the distances between them."""
    query, block = _dense_rows(qkv[0]), _as_block(*qkv[1:])
    call("relative_attention", out, query, block, starts, float(scale), *bias)
    return out


def multiply_by_index(
    out: Tensor, x: Tensor, weights: Tensor, indices: Tensor, scale: float = 1, add: bool = False
) -> None:
    """out[t] = scale * weights[indices[t]] @ x[t], or += that. A negative index counts as zeros."""
    call("multiply_by_index", out, _dense_rows(x), weights, indices, float(scale), add)


def route(
    logits: Tensor,
    count: int,
    renormalize: bool,
    *,
    sigmoid: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    scale: float = 1,
) -> tuple[Tensor, Tensor]:
    """Returns the weights and the ids of each token's `count` best experts."""
    weights = logits.new_empty((len(logits), count), dtype=torch.float32)
    ids = logits.new_empty(weights.shape, dtype=torch.int32)
    options = bias, sigmoid, groups, kept_groups, renormalize, float(scale)
    call("route", weights, ids, _dense_rows(logits), *options)
    return weights, ids


class ExpertAdapters(NamedTuple):
    """LoRA's matrices, each as [adapters, experts, outputs, inputs]."""

    # Each token's adapter, or -1. If there are fewer than rows of x, each serves several in turn.
    indices: Tensor
    down_a: Tensor
    down_b: Tensor
    # For the first half of `up`, which is all of it if there is no gate, and for the second.
    first_a: Tensor
    first_b: Tensor
    second_a: Tensor | None = None
    second_b: Tensor | None = None


def experts(
    x: Tensor,
    up: Packed,
    down: Packed,
    inner: int,
    weights: Tensor,
    ids: Tensor,
    function: Activation | Gating,
    expert_map: Tensor | None = None,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    second: Packed | None = None,
    adapters: ExpertAdapters | None = None,
) -> Tensor:
    """Runs each token's experts. `up`, `down` and `biases` are stacks over the local experts.

    `expert_map` maps an expert's id to its index in them, or to -1 if another rank holds it.
    With a `second` stack, `up` has only the gates, and that has the up projections.
    """
    out = x.new_empty(x.shape)
    seconds = second.operands() if second else (None, 0, None, None)
    stacks = *up.operands(), *seconds, *down.operands(), *biases
    gating = function if isinstance(function, Gating) else Gating(function)
    options = inner, *gating, *(adapters or [None] * len(ExpertAdapters._fields))
    call("experts", out, _dense_rows(x), weights, ids, expert_map, *stacks, *options)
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
