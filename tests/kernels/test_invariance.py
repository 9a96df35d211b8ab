"""A token's result has the same bits whatever shares its call, on any number of threads."""

import itertools

import pytest
import torch

from hw_plugin.config.model import TRAILER_BYTES
from hw_plugin.native import library, ops
from hw_plugin.native.described import Activation
from tests.kernels.values import stack


def cuts(rng, count):
    """Ranges that cover `count`, from single tokens to most of them."""
    start = 0
    while start < count:
        stop = min(count, start + rng.choice([1, 1, 2, 3, 7, 30, 200]))
        yield slice(start, stop)
        start = stop


def machine(rng):
    """Its threads and its memory nodes."""
    return rng.choice([1, 2, 3, 4, 5, 5, 64, 192]), rng.choice([1, 1, 2, 3])


def check_rows(rng, set_threads, function, *inputs):
    whole = function(*inputs)
    for rows in cuts(rng, len(whole)):
        set_threads(*machine(rng))
        assert torch.equal(function(*(x[rows] for x in inputs)), whole[rows])


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_products(rng, dtype, bits, set_threads):
    for inputs, outputs in ((45, 150), (700, 35)):
        packed = ops.pack(torch.randn(outputs, inputs).to(dtype), bits=bits)
        bias, x = torch.randn(outputs), torch.randn(60, inputs).to(dtype)

        def product(x, packed=packed, bias=bias):
            return ops.linear(x, packed, len(bias), bias, torch.float32)

        check_rows(rng, set_threads, product, x)


@pytest.mark.parametrize("bits", [None, 4])
def test_experts_adapters_and_norms(rng, bits, set_threads):
    ups, downs = stack(torch.randn(4, 40, 37), bits), stack(torch.randn(4, 37, 20), bits)
    first, second = torch.randn(2, 8, 37), torch.randn(2, 37, 8)

    def layer(x, logits, indices):
        x = ops.layer_norm(x, None, None, 1e-5)
        out = ops.experts(x, ups, downs, 20, *ops.route(logits, 3, True), Activation.SILU)
        ops.multiply_by_index(low := x.new_empty(len(x), 8), x, first, indices)
        ops.multiply_by_index(out, low, second, indices, 0.5, add=True)
        return ops.rms_norm(out, None, 1e-5)

    inputs = torch.randn(50, 37), torch.randn(50, 4), torch.randint(-1, 2, (50,))
    inputs[2][20:45] = 1
    check_rows(rng, set_threads, layer, *inputs)


def test_long_rows_that_are_cut_into_parts(rng, set_threads):
    ups, downs = stack(torch.randn(8, 32, 2100), None), stack(torch.randn(8, 2100, 16), None)
    x, wide, routed = (
        torch.randn(2, 2100),
        torch.randn(2, 9000),
        ops.route(torch.randn(2, 8), 8, True),
    )

    def results():
        activated = ops.activation(wide, Activation.SILU, wide.flip(0))
        return torch.cat([activated, ops.experts(x, ups, downs, 16, *routed, Activation.SILU)], 1)

    set_threads(1)
    expected = results()
    for threads, nodes in ((8, 1), (64, 2), (192, 4)):
        set_threads(threads, nodes)
        assert torch.equal(results(), expected)


class Context:
    """One request's keys and values, in a cache that it shares with a neighbour's."""

    def __init__(self, rng, dtype, length, eight_bits=False, size=None, group=None, **options):
        self.size, group = size or rng.choice([6, 16, 24]), group or rng.choice([1, 3, 5])
        self.cache = torch.randn(2 * length // 16 + 2, 1, 16, 2 * self.size).to(dtype)
        if eight_bits:
            halves = self.cache.view(-1, 1, 2 * self.size).chunk(2, -1)
            halves[0][::2, :, 3] *= 9  # An outlier.
            width = 2 * self.size + TRAILER_BYTES
            self.cache = torch.empty(*self.cache.shape[:3], width, dtype=torch.uint8)
            ops.write_kv(self.cache, *halves, torch.arange(len(halves[0])))
        self.table = torch.arange(len(self.cache), dtype=torch.int32).view(2, -1)
        self.query = (torch.randn(length, group, self.size) * 3).to(dtype)
        self.options = {k: torch.rand(group) if v is ... else v for k, v in options.items()}

    def attend(self, tokens, neighbour_queries=0, neighbour_length=0):
        query = torch.cat([self.query[tokens], self.query[:neighbour_queries]])
        count, out = tokens.stop - tokens.start, torch.empty(query.shape)
        starts = torch.tensor([0, count, len(query)])
        lengths = torch.tensor([tokens.stop, neighbour_length])
        ops.attention(
            out, query, self.cache, starts, lengths, self.table, scale=0.3, **self.options
        )
        return out[:count]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 110, "sinks": ...},
        {"soft_cap": 2.0, "slopes": ...},
        {"eight_bits": True},
        {"eight_bits": True, "size": 72, "window": 110},
        {"size": 64},
        {"size": 8, "group": 21, "window": 110},  # A whole vector of heads, and some more.
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_attention(rng, dtype, options, set_threads):
    context = Context(rng, dtype, 320, **options)
    whole = context.attend(slice(0, 320))
    singles = [slice(at, at + 1) for at in (0, 95, 96, 191, 192, 250, 319)]
    drafts = [slice(at, at + 3) for at in (94, 95, 203, 204)]
    for tokens in itertools.chain(singles, drafts, cuts(rng, 320)):
        set_threads(*machine(rng))
        length = rng.randint(20, 320)
        found = context.attend(tokens, rng.choice([0, 1, 20]), length)
        assert torch.equal(found, whole[tokens]), tokens


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_later_token_that_is_not_finite_changes_no_earlier_one(rng, dtype, bad):
    context = Context(rng, dtype, 160)
    before = context.attend(slice(0, 160))
    context.cache[130 // 16, :, 130 % 16] = bad
    after = context.attend(slice(0, 160))
    assert torch.equal(after[:130], before[:130])
    assert not after[130:].isfinite().any()
    assert torch.equal(context.attend(slice(128, 131))[:2], before[128:130])


def test_few_rows_stay_off_the_tile_unit_where_it_sums_as_documented(request):
    library.call("decodes_on_tiles", on_tiles := torch.ones(1, dtype=torch.int64))
    # A real processor is free to differ, and the tests above check its bits either way.
    assert not on_tiles or request.node.callspec.params["remote"].endswith("-amx")
