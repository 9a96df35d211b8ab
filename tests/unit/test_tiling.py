"""Groups of kernels that run tile by tile have the bits of the same kernels run one by one."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from hw_plugin.graph.eager import Lowered
from hw_plugin.graph.memory import Arena
from hw_plugin.graph.recorder import record
from hw_plugin.graph.replay import Graph
from hw_plugin.graph.shape_graphs import MOST_GRAPHS, ShapeGraphs
from hw_plugin.graph.tiling import LIGHT, STEP_ROWS, Tiled, tile
from hw_plugin.native import library, ops
from tests.unit.test_graph import BROKEN, NATIVE, WEIGHT, trace

MOST = 1500
UP, DOWN = ops.pack(torch.randn(24, 8)), ops.pack(torch.randn(8, 24))


@pytest.fixture(autouse=True)
def _three_threads():
    library.configure(threads=3)
    yield
    library.configure()


@torch.inference_mode()
def check(function):
    first, second, largest = (trace(function, tokens) for tokens in (2, 3, MOST))
    traces = tile(first, second, largest)
    plain, tiled = (Graph(*two, range(2, MOST + 1), Arena()) for two in ((first, second), traces))
    for tokens in (2, 191, 192, 577, MOST, 30):
        x = torch.randn(tokens, 8)
        found, expected = tiled.replay(tokens, [x]), plain.replay(tokens, [x])
        torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
    return [step for step in traces[0].steps if isinstance(step, Tiled)]


def feed_forward(x):
    return F.layer_norm(x + ops.linear(F.gelu(ops.linear(x, UP, 24)), DOWN, 8), (8,), WEIGHT)


def shifted_in_place(x):
    y = torch.cat([x, x[:1]]) * 2
    z = y[1:] + 1
    y[:-1] *= z
    return y[1:] + z


def test_layers_are_one_group_and_share_their_scratch_memory():
    (one,), (three,) = (
        check(feed_forward),
        check(lambda x: feed_forward(feed_forward(feed_forward(x)))),
    )
    assert (len(one.kernels), len(three.kernels)) == (4, 12)
    assert three.row_bytes < 2 * one.row_bytes


# In each of these, a row of the result depends on other rows of something just computed.
ACROSS_ROWS = {
    "shifted in place": shifted_in_place,
    "the first row for all": lambda x: (y := x * 2 + 1) * y[:1] + 3,
    "a row as a weight": lambda x: F.layer_norm(y := x * 2, (8,), y[1]) + 1,
    "overlapping rows": lambda x: (y := x * 2)[:-1] + y[1:],
    "another pitch": lambda x: (x * 2).as_strided((len(x), 4), (4, 1)) + 1,
}
CASES = NATIVE | BROKEN | ACROSS_ROWS


@pytest.mark.parametrize("name", CASES)
def test_tiles_change_nothing(name):
    check(CASES[name])


@pytest.mark.parametrize("seed", range(15))
def test_random_programs(seed):
    steps = [
        torch.add,
        lambda a, b: feed_forward(a) * b,
        lambda a, b: a - b.flip(0),
        lambda a, b: a.add_(b),
        lambda a, b: torch.cat([a[:, 3:], b[:, :3].half().float()], 1),
    ]

    def program(x):
        rng, values = random.Random(seed), [x]
        for _ in range(12):
            values.append(rng.choice(steps)(*rng.choices(values, k=2)).tanh())
        return values[-1] + rng.choice(values)

    assert check(program)


ON_IMAGES = {
    "feed forward": feed_forward,
    "the same positions for each image": lambda x: feed_forward(x + x[:1]) * 2,
    "patches first": lambda x: feed_forward((x * 2).transpose(0, 1) + 1),
    "some of the patches": lambda x: (feed_forward(x)[:, 1:] * 2).tanh(),
    "shifted in place": lambda x: shifted_in_place(x.flatten(0, 1)),
}


@pytest.mark.parametrize("name", ON_IMAGES)
@pytest.mark.parametrize("shape", [(1, 700, 8), (700, 1, 8), (5, 1401, 8), (2, 3, 8)])
@torch.inference_mode()
def test_a_graph_by_shape_is_captured_at_the_second_call_and_changes_nothing(name, shape):
    function = ON_IMAGES[name]
    steps = []
    graphs = ShapeGraphs(function, Arena(), lambda: steps.append(1))
    assert not graphs.find(((torch.randn(shape),), {}))
    for x in torch.randn(2, *shape):
        found = graphs.find(((x,), {}))()
        with Lowered():
            torch.testing.assert_close(found, function(x), atol=0, rtol=0)
    assert len(graphs.all()) == 1
    if name == "feed forward":  # One group, in pieces.
        assert len(steps) == 2 * math.ceil(shape[0] * shape[1] / STEP_ROWS)


@torch.inference_mode()
def test_graphs_by_shape_are_bounded_and_tell_constants_apart():
    graphs = ShapeGraphs(lambda x, scale, shift: x * scale + shift, Arena())
    for scale in range(MOST_GRAPHS + 3):
        arguments = (torch.ones(2, 8), scale), {"shift": torch.tensor(0.5)}
        assert not graphs.find(arguments)
        assert graphs.find(arguments)().eq(scale + 0.5).all()
    assert len(graphs.all()) == MOST_GRAPHS


@pytest.mark.parametrize("threads", [2, 3, 64])
@torch.inference_mode()
def test_the_light_kernels_before_attention_share_one_barrier(threads):
    cache, table = torch.zeros(40, 2, 16, 256), torch.randn(99, 128)
    weight = ops.pack(torch.randn(8 * 128, 8))

    def layer(x, positions, slots):
        query, key, value = ops.linear(x, weight, 8 * 128).view(-1, 8, 128).split([4, 2, 2], 1)
        query, key = (
            ops.rotary(ops.rms_norm(part, None, 1e-6), positions, 128, table, True)
            for part in (query, key)
        )
        ops.write_kv(cache, key, value, slots)
        return [query]

    def inputs(tokens):
        return [torch.randn(tokens, 8), torch.randint(99, (tokens,)), torch.randperm(640)[:tokens]]

    first, second, largest = (record(layer, inputs(tokens)) for tokens in (2, 3, 600))
    traces = tile(first, second, largest, LIGHT)
    (group,) = (step for step in traces[0].steps if isinstance(step, Tiled))
    assert [kernel.name for kernel in group.kernels] == [*["norm", "rotary"] * 2, "write_kv"]
    graph = Graph(*traces, range(2, 601), Arena())
    one = tile(*[record(layer, inputs(1))] * 3, LIGHT)
    assert group.head_parts == one[0].steps[-1].head_parts == 2
    alone = Graph(*one, range(1, 2), Arena())
    library.configure(threads=threads)
    for given in map(inputs, (1, 2, 17, 600, 131)):
        cache.zero_()
        expected = [*layer(*given), cache.clone()]
        cache.zero_()
        found = [*(graph if len(given[0]) > 1 else alone).replay(len(given[0]), given), cache]
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


@torch.inference_mode()
def test_heads_that_read_one_another_are_not_cut_apart():
    def function(x):
        heads = x.view(-1, 4, 2) * 2
        return heads[:, :2] + heads[:, 2:], heads.view(-1, 2, 4) + 1

    library.configure(threads=64)
    for index in range(2):
        (group,) = check(lambda x, index=index: function(x)[index].flatten(1).cumsum(0))
        assert group.head_parts == 1
