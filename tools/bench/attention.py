"""Attention alone, in both caches, against the arithmetic peak and the memory's rate."""

import argparse
from functools import partial

import torch
from torch import Tensor

from hw_plugin.config.model import TRAILER_BYTES
from hw_plugin.native import ops, pages
from hw_plugin.native.machine import Limits

from .formats import program_seconds
from .harness import OURS, Result, Run, turns

_SIZE, _KV_HEADS, _BLOCK, _CHUNK = 128, 8, 32, 512
# Well beyond any last-level cache.
_BYTES = 1 << 29
# Query heads to a KV head, and tokens.
_DECODES = {"1 head": (1, 1), "4 heads": (4, 1), "8 heads": (8, 1), "4 heads, 3 drafts": (4, 4)}


def _caches(depth: int, dtype: torch.dtype, eight_bits: bool, outliers: bool) -> Tensor:
    """Returns one request's KV cache, copied for enough layers to exceed the CPU's caches."""
    key, value = torch.randn(2, depth, _KV_HEADS, _SIZE).to(dtype)
    if outliers:
        key[..., 5::24] += 50
    shape = -(-depth // _BLOCK), _KV_HEADS, _BLOCK, 2 * _SIZE + eight_bits * TRAILER_BYTES
    cache = torch.zeros(shape, dtype=torch.uint8 if eight_bits else dtype)
    ops.write_kv(cache, key, value, torch.arange(depth))
    layers = -(-_BYTES // cache.nbytes)
    memory = pages.spread(pages.allocate(layers * cache.nbytes))
    return memory.view(cache.dtype).view(layers, *shape).copy_(cache)


def _seconds(caches: Tensor, depth: int, dtype: torch.dtype, group: int, tokens: int) -> float:
    query = torch.randn(tokens, group * _KV_HEADS, _SIZE).to(dtype)
    out, table = torch.zeros_like(query), torch.arange(caches.shape[1])[None]
    batch = torch.tensor([0, tokens]), torch.tensor([depth]), table
    layer = partial(ops.attention, out, query, scale=_SIZE**-0.5)
    return program_seconds([partial(layer, cache, *batch) for cache in caches])


def _prefill(caches: Tensor, depth: int, dtype: torch.dtype) -> float:
    """Returns attention's FLOPs a second on the last chunk of a prompt."""
    tokens = min(_CHUNK, depth)
    flops = 4 * _SIZE * 4 * _KV_HEADS * tokens * (depth - (tokens - 1) / 2)
    return flops / _seconds(caches[:1], depth, dtype, 4, tokens)


def _decode(caches: Tensor, depth: int, dtype: torch.dtype, group: int, tokens: int) -> float:
    """Returns the bytes of KV cache that attention reads a second while decoding."""
    return caches.nbytes / _seconds(caches, depth, dtype, group, min(tokens, depth))


def measure(arguments: argparse.Namespace) -> Result:
    dtype = getattr(torch, "bfloat16" if arguments.dtype == "auto" else arguments.dtype)
    limits, result = Limits(), Result()
    result.notes = ["An 8-bit prefill is set against the same peak as a 16-bit one."]
    kinds = {f"{8 * dtype.itemsize}-bit": (False, False), "8-bit": (True, False)}
    for depth in arguments.depth or [16384]:
        for kind, form in (kinds | {"8-bit with outliers": (True, True)}).items():
            given = _caches(depth, dtype, *form), depth, dtype
            prefill = f"prefill at {depth:,}, {kind}"
            peak = partial(limits.arithmetic_peak, dtype)
            rows: dict[str, dict[str, Run]] = {
                prefill: {OURS: partial(_prefill, *given), "limit": peak}
            }
            for name, shape in _DECODES.items():
                sides: dict[str, Run] = {OURS: partial(_decode, *given, *shape)}
                rows[f"decode at {depth:,}, {kind}, {name}"] = sides | {"limit": limits.read_rate}
            for label, name, run in turns(arguments.rounds, rows):
                result.add(label, "GFLOP/s" if label == prefill else "GB/s", name, run() / 1e9)
    return result
