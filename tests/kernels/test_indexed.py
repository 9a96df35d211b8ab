import pytest
import torch

from hw_plugin.native import ops
from hw_plugin.native.library import KernelError
from hw_plugin.native.ops import Activation
from tests.kernels.values import assert_close, stack, strided


def test_each_token_is_multiplied_by_its_own_adapter(rng, dtype):
    for inputs, outputs, add in ((1, 1, False), (70, 9, False), (8, 600, True), (33, 257, True)):
        tokens = rng.randint(1, 12)
        x, weights = (
            strided(rng, tokens, inputs, dtype=torch.float32),
            strided(rng, 3, outputs, inputs, dtype=dtype),
        )
        out, indices = strided(rng, tokens, outputs, dtype=dtype), torch.randint(-1, 3, (tokens,))
        product = (weights.double()[indices] @ x.double()[..., None])[..., 0] * (indices >= 0)[
            :, None
        ]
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


@pytest.mark.parametrize(
    ("ids", "inner", "message"),
    [([0, 2], 4, "expert 2 is outside"), ([1, 1], 4, "twice"), ([0, 1], 9, "packed has shape")],
)
def test_bad_experts_raise(ids, inner, message):
    stacks = stack(torch.ones(2, 8, 3)), stack(torch.ones(2, 3, 4))
    with pytest.raises(KernelError, match=message):
        ops.experts(
            torch.ones(1, 3), *stacks, inner, torch.ones(1, 2), torch.tensor([ids]), Activation.SILU
        )
