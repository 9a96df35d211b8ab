import itertools

import pytest
import torch
import torch.nn.functional as F

from hw_plugin.native import ops
from hw_plugin.native.described import Activation
from hw_plugin.native.library import KernelError
from hw_plugin.native.ops import Gating
from tests.kernels.values import assert_close, stack, strided


def test_each_token_is_multiplied_by_its_own_adapter(rng, dtype):
    shapes = (1, 1), (70, 9), (8, 600), (33, 257), (24, 1100), (17, 1030)
    for (inputs, outputs), add in itertools.product(shapes, (False, True)):
        tokens = rng.randint(1, 40)
        x, weights = (
            strided(rng, tokens, inputs, dtype=torch.float32),
            strided(rng, 3, outputs, inputs, dtype=dtype),
        )
        out = strided(rng, tokens, outputs, dtype=dtype)
        # As in a batch, where a prompt's tokens have one adapter.
        indices = torch.randint(-1, 3, (tokens,)).repeat_interleave(rng.randint(1, 7))[:tokens]
        product = (x.double() @ weights.double().mT)[indices, range(tokens)]
        product *= indices[:, None] >= 0
        expected = product / 2 + out.double() * add
        ops.multiply_by_index(out, x, weights, indices, 0.5, add)
        assert_close(out, expected, 1e-5)
    with pytest.raises(KernelError, match="index 3 is outside"):
        ops.multiply_by_index(out, x, weights, torch.full((tokens,), 3))


@pytest.mark.parametrize("renormalize", [False, True])
def test_routing(rng, dtype, renormalize):
    for count, chosen in ((1, 1), (8, 2), (33, 8), (5, 5)):
        logits = strided(rng, 40, count, dtype=dtype)
        best, ids = logits.double().softmax(-1).sort(descending=True, stable=True)
        best = best[:, :chosen]
        weights, found = ops.route(logits, chosen, renormalize)
        assert torch.equal(found.long(), ids[:, :chosen])
        assert_close(weights, best / best.sum(-1, keepdim=True) if renormalize else best, 1e-5)
    assert ops.route(torch.full((1, 40), torch.nan), 2, renormalize)[1].tolist() == [[0, 1]]


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_routing_within_the_best_groups(rng, sigmoid, biased):
    logits, bias = torch.randn(50, 24), torch.randn(24) / 8 if biased else None
    scores = logits.double().sigmoid() if sigmoid else logits.double().softmax(-1)
    merit = (scores + bias if biased else scores).view(50, 4, 6)
    worst = merit.topk(1 + biased).values.sum(-1).topk(2, largest=False).indices
    ids = merit.scatter(1, worst[..., None].expand(-1, -1, 6), -9).flatten(1).topk(5).indices
    options = {"sigmoid": sigmoid, "bias": bias, "groups": 4, "kept_groups": 2, "scale": 2.5}
    weights, found = ops.route(logits, 5, sigmoid, **options)
    assert torch.equal(found.long(), ids)
    best = scores.gather(1, ids)
    assert_close(weights, 2.5 * (best / best.sum(-1, True) if sigmoid else best), 1e-5)


GATINGS = {
    Gating(Activation.RELU2, gated=False): lambda g: g.relu() ** 2,
    Gating(Activation.GELU_TANH): lambda g, u: F.gelu(g, approximate="tanh") * u,
    Gating(Activation.SILU, limit=0.5, limit_after=True): (
        lambda g, u: F.silu(g).clamp(max=0.5) * u.clamp(-0.5, 0.5)
    ),
    Gating(Activation.SILU, limit=0.7, offset=1.0, sharpness=1.7): (
        lambda g, u: F.silu(1.7 * g.clamp(max=0.7)) / 1.7 * (u.clamp(-0.7, 0.7) + 1)
    ),
}


@pytest.mark.parametrize(("tokens", "count"), [(2, 3), (300, 2), (60, 30)])
def test_biases_and_activations_in_one_pass_or_two(rng, tokens, count):
    width, inner = 70, 45
    x = strided(rng, tokens, width, dtype=torch.float32)
    weights, ids = ops.route(torch.randn(tokens, count), 2, True)
    for gating, function in GATINGS.items():
        wide = inner * (1 + gating.gated)
        ups, downs = torch.randn(count, wide, width) / 8, torch.randn(count, width, inner) / 8
        biases = torch.randn(count, wide), torch.randn(count, width)
        gates = torch.einsum("eoi,ti->teo", ups.double(), x.double()) + biases[0]
        results = torch.einsum("eoi,tei->teo", downs.double(), function(*gates.split(inner, -1)))
        chosen = (results + biases[1])[torch.arange(tokens)[:, None], ids]
        found = ops.experts(x, stack(ups), stack(downs), inner, weights, ids, gating, None, biases)
        assert_close(found, (chosen * weights[..., None]).sum(1), 2e-5)


def test_each_head_is_multiplied_by_its_own_weight(rng, dtype):
    for tokens in (1, 200):
        x, weights = strided(rng, tokens, 3, 21, dtype=dtype), strided(rng, 3, 37, 21, dtype=dtype)
        out = strided(rng, tokens, 3, 37, dtype=dtype)
        ops.linear_by_head(out, x, stack(weights))
        assert_close(out, torch.einsum("hoi,thi->tho", weights.double(), x.double()), 1e-5)


def test_only_the_chosen_local_experts_count(rng, dtype):
    for tokens, expert_map in ((1, None), (23, None), (9, torch.tensor([-1, 0, 3, -1, 1, 2]))):
        width, inner = rng.randint(1, 50), rng.randint(1, 40)
        x = strided(rng, tokens, width, dtype=dtype)
        ups = strided(rng, 5, 2 * inner, width, dtype=dtype, scale=width**-0.5)
        downs = strided(rng, 5, width, inner, dtype=dtype, scale=inner**-0.5)
        ups[4] = downs[4] = torch.nan  # No token chooses it.
        weights, ids = ops.route(torch.randn(tokens, 4 if expert_map is None else 6), 2, False)
        local = ids.long() if expert_map is None else expert_map[ids]
        gate, up = torch.einsum("tkoi,ti->tko", ups.double()[local.clamp(0)], x.double()).chunk(
            2, -1
        )
        hidden = (torch.nn.functional.silu(gate) * up).to(dtype).double()
        results = torch.einsum("tkoi,tki->tko", downs.double()[local.clamp(0)], hidden)
        expected = (results * (weights * (local >= 0))[..., None]).sum(1)
        found = ops.experts(
            x, stack(ups), stack(downs), inner, weights, ids, Activation.SILU, expert_map
        )
        # A hidden value may round the other way.
        assert_close(found, expected, 1e-5 if dtype == torch.float32 else 2e-3)


@pytest.mark.parametrize("rows_each", [1, 2])
def test_experts_with_adapters_equal_those_with_merged_weights(rng, rows_each):
    width, inner, rank = rng.randint(1, 50), rng.randint(1, 40), rng.randint(1, 9)
    indices = torch.tensor([1, -1, 0, 0, 1, -1, 1])
    x = strided(rng, len(indices) * rows_each, width, dtype=torch.float32)
    ups, downs = torch.randn(4, 2 * inner, width) / 6, torch.randn(4, width, inner) / 6
    shapes = (rank, inner), (width, rank), *((rank, width), (inner, rank)) * 2
    low = [torch.randn(2, 4, *shape) / 4 for shape in shapes]
    choices = *ops.route(torch.randn(len(x), 4), 2, False), Activation.SILU

    def run(ups, downs, adapters=None):
        return ops.experts(x, stack(ups), stack(downs), inner, *choices, adapters=adapters)

    found = run(ups, downs, ops.ExpertAdapters(indices, *low))
    of_row = indices.repeat_interleave(rows_each)
    assert torch.equal(found[of_row < 0], run(ups, downs)[of_row < 0])
    for adapter in (0, 1):
        down, gate, up = (b[adapter] @ a[adapter] for a, b in zip(low[::2], low[1::2], strict=True))
        merged = run(ups + torch.cat([gate, up], 1), downs + down)
        assert_close(found[of_row == adapter], merged[of_row == adapter].double(), 1e-4)
    with pytest.raises(KernelError, match="adapter 2 is outside"):
        run(ups, downs, ops.ExpertAdapters(indices + 1, *low))


@pytest.mark.parametrize(
    ("ids", "inner", "message"),
    [([0, 2], 4, "expert 2 is outside"), ([0, 1], 9, "packed has shape")],
)
def test_bad_experts_raise(ids, inner, message):
    stacks = stack(torch.ones(2, 8, 3)), stack(torch.ones(2, 3, 4))
    with pytest.raises(KernelError, match=message):
        ops.experts(
            torch.ones(1, 3), *stacks, inner, torch.ones(1, 2), torch.tensor([ids]), Activation.SILU
        )
