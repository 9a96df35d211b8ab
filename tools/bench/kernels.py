"""The matrix products alone, on a model's layer shapes, with no weight in cache."""

import argparse
import itertools
from functools import partial

import torch
from vllm.config import ModelConfig

from hw_plugin.formats import ONLINE
from hw_plugin.native import library, ops, pages
from hw_plugin.native.machine import Limits

from . import formats
from .harness import OURS, Result, turns

# Well beyond any last-level cache.
_WEIGHT_BYTES = 1 << 30


def _layer_shapes(model: ModelConfig) -> list[tuple[int, int]]:
    """Returns [outputs, inputs] of the attention projections and a gated feed-forward block."""
    hidden, head = model.get_hidden_size(), model.get_head_size()
    queries = model.hf_text_config.num_attention_heads * head
    inner = getattr(model.hf_text_config, "intermediate_size", None) or 4 * hidden
    fused = queries + 2 * model.get_total_num_kv_heads() * head
    return [(fused, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]


def measure(arguments: argparse.Namespace) -> Result:
    model = ModelConfig(arguments.model, dtype=arguments.dtype)
    shapes, dtype = _layer_shapes(model), model.dtype
    bits = ONLINE.get(arguments.quantization)
    packed = [ops.pack(torch.randn(shape).to(dtype), bits=bits) for shape in shapes]
    layer, tag = [weight.data for weight in packed], packed[0].format.tag
    layers = -(-_WEIGHT_BYTES // sum(weight.nbytes for weight in layer))
    weights = pages.allocate_all([(weight.shape, weight.dtype) for weight in layer] * layers)
    for weight, values in zip(weights, itertools.cycle(layer)):
        weight.copy_(values)
    size = sum(weight.nbytes for weight in weights)
    limits, result = Limits(), Result()
    heights = {f"{rows} row{'s' * (rows > 1)}": {OURS: rows} for rows in (1, 4, 16, 512)}
    for label, _, rows in turns(arguments.rounds, heights):
        sides = [
            (torch.zeros(rows, n).to(dtype), torch.randn(rows, k).to(dtype)) for n, k in shapes
        ]
        products = [
            partial(library.call, "linear", out, x, weight, tag, None, None, None)
            for weight, (out, x) in zip(weights, itertools.cycle(sides))
        ]
        elapsed = formats.program_seconds(products, 4 if rows < 512 else 1)
        read_rate, peak = limits.read_rate(), limits.arithmetic_peak(layer[0].dtype)
        result.add_limits(read_rate, peak)
        flops = 2 * rows * layers * sum(n * k for n, k in shapes)
        unit, work, limit = ("GB/s", size, read_rate) if rows <= 4 else ("GFLOP/s", flops, peak)
        result.add(label, unit, OURS, work / elapsed / 1e9)
        result.add(label, unit, "limit", limit / 1e9)
    formats.measure(result, limits, arguments.rounds)
    return result
