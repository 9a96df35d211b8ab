"""Finishing only some tokens gives those the bits of a whole replay."""

import pytest
import torch
import torch.nn.functional as F

from hw_plugin.graph import tail
from hw_plugin.graph.memory import Arena
from hw_plugin.graph.recorder import record
from hw_plugin.graph.replay import Graph
from hw_plugin.graph.tiling import LIGHT, tile
from hw_plugin.native import ops
from hw_plugin.native.described import Activation
from tests.kernels.values import stack
from tests.unit.test_graph import WEIGHT, trace

MOST = 300
UP, DOWN, ROUTER = (ops.pack(torch.randn(shape)) for shape in ((48, 8), (8, 24), (3, 8)))
EXPERTS = stack(torch.randn(3, 48, 8), None), stack(torch.randn(3, 8, 24), None)


def mixed(x):
    """It stands for attention, in that each token sees the others."""
    return x + x[:1]


def dense(x):
    x = x.cumsum(0)
    gate, up = ops.linear(ops.rms_norm(x, WEIGHT + 1, 1e-5), UP, 48).chunk(2, -1)
    return ops.add_rms_norm(ops.linear(F.silu(gate) * up, DOWN, 8), x, WEIGHT, 1e-5)[0]


def sparse(x):
    x = x.cumsum(0)
    choices = ops.route(ops.linear(x, ROUTER, 3), 2, True)
    return x + ops.experts(x, *EXPERTS, 24, *choices, Activation.SILU)


def mixed_in_the_middle(x):
    return ops.linear(mixed(ops.linear(x, UP, 48)[:, :24]), DOWN, 8) + x


def with_the_first_tokens_bias(x):
    return ops.linear(ops.linear(dense(x), UP, 48)[:, :24], DOWN, 8, x[0])


def shifted(x):
    return ops.linear(torch.cat([x, x[:1]])[1:], UP, 48)


def mixed_at_the_end(x):
    return mixed(dense(x))


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (dense, 2),
        (sparse, 2),
        (mixed_in_the_middle, 1),
        (with_the_first_tokens_bias, 0),
        (shifted, 0),
        (mixed_at_the_end, 0),
    ],
)
@torch.inference_mode()
def test_only_steps_that_treat_each_token_alone_are_spared(function, products):
    traces = tile(*(trace(function, tokens) for tokens in (2, 3, MOST)), LIGHT)
    found = tail.find(*traces)
    names = [getattr(step, "name", "") for step in traces[0].steps[found.start :]] if found else []
    assert names.count("linear") + names.count("experts") == products
    graph = Graph(*traces, range(2, MOST + 1), Arena(), tail=found)
    for tokens, rows in ((2, [1]), (MOST, [299]), (50, [0, 1, 7, 49]), (9, [8])):
        x, wanted = torch.randn(tokens, 8), torch.tensor(rows)
        (few,), (whole,) = graph.replay(tokens, [x], wanted), graph.replay(tokens, [x])
        assert torch.equal(few[wanted], whole[wanted])
        assert few.any(1).sum() == (len(rows) if products else tokens)


@pytest.mark.parametrize("sees_ahead", [False, True])
@torch.inference_mode()
def test_only_the_wanted_tokens_attend(sees_ahead):
    cache, table = torch.randn(12, 1, 16, 16), torch.arange(12).view(3, 4)

    def metadata(counts):
        ends, lengths = torch.tensor(counts).cumsum(0), torch.tensor(counts) + 5
        slots = torch.cat([64 * r + 5 + torch.arange(n) for r, n in enumerate(counts)])
        visible = torch.minimum(slots % 64 + 3, lengths[slots // 64])
        return [F.pad(ends, (1, 0)), lengths, table[: len(counts)], slots, visible]

    def traced(tokens):
        *batch, slots, visible = given = metadata([tokens])

        def layer(x):
            query, key, value = ops.linear(x, UP, 48).view(-1, 6, 8)[:, :5].split([3, 1, 1], 1)
            ops.write_kv(cache, key, value, slots)
            out, seen = torch.empty_like(query), visible if sees_ahead else None
            ops.attention(out, query, cache, *batch, scale=0.05, window=20, visible=seen)
            return [ops.linear(out.flatten(1), DOWN, 8)]

        return record(layer, [torch.zeros(tokens, 8)], given)

    first, second = traced(2), traced(3)
    graph = Graph(first, second, range(2, 99), Arena(), tail=(found := tail.find(first, second)))
    assert len(found.attentions) == 1
    inputs, wanted = (
        [torch.randn(71, 8), *metadata([40, 1, 30])],
        torch.tensor([39, 40, 68, 69, 70]),
    )
    (few,), (whole,) = graph.replay(71, inputs, wanted), graph.replay(71, inputs)
    assert torch.equal(few[wanted], whole[wanted])
