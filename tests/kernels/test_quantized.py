import pytest
import torch
from torch.nn.functional import pad

from hw_plugin.native import formats, ops
from hw_plugin.native.library import KernelError
from hw_plugin.native.ops import Activation
from tests.kernels.values import assert_close, stack, strided


@pytest.fixture(params=[8, 4])
def bits(request):
    return request.param


def restored(packed, shape):
    return ops.packed_rows(packed, shape, torch.arange(shape[0]), torch.float32)


def groups(x):
    return pad(x.float(), (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))


def check_product(rng, dtype, bits, rows, inputs, outputs):
    # Whole multiples of each group's step, so that rounding x to 8 bits loses nothing.
    steps = torch.randint(-127, 128, (rows, inputs))
    steps[:, ::32] = rng.choice([-127, 127])
    if bits == 8:  # There, the sum of each pair must fit too.
        first, second = steps[:, : inputs - 1 : 2], steps[:, 1::2]
        second.copy_((first + second).clamp(-127, 127) - first)
    sizes = 2.0 ** torch.randint(-9, -5, (rows, inputs // 32 + 1)).repeat_interleave(32, 1)
    x = strided(rng, rows, inputs, dtype=dtype).copy_(steps * sizes[:, :inputs])
    packed = ops.pack(strided(rng, outputs, inputs, dtype=dtype, scale=inputs**-0.5), bits=bits)
    bias = rng.choice([None, strided(rng, outputs, dtype=dtype)])
    expected = x.double() @ restored(packed, (outputs, inputs)).double().T
    out = ops.linear(x, packed, outputs, bias, torch.float32)
    torch.testing.assert_close(
        out, (expected + (0 if bias is None else bias)).float(), rtol=0, atol=3e-5
    )


def test_every_tile_height(rng, dtype, bits):
    for rows in range(19):
        check_product(rng, dtype, bits, rows, rng.randint(1, 90), rng.randint(1, 100))


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (1, 2283, 70), (3, 641, 70), (13, 1057, 17), (193, 40, 49), (770, 9, 20)],
    ids=str,
)
def test_across_the_blocking(rng, bits, shape):
    check_product(rng, torch.bfloat16, bits, *shape)


def test_the_largest_codes_overflow_nothing(bits):
    codes = torch.tensor([0, 2**bits - 1], dtype=torch.uint8)[:, None].expand(2, 64)
    packed = ops.pack_quantized(codes, torch.ones(2, 1), None, bits)
    for rows in (2, 18):
        x = torch.tensor([127.0, -127.0]).repeat(rows // 2)[:, None].expand(rows, 64)
        # At 8 bits, each input of a pair is then 63.5 steps, and both round away from zero.
        expected = x @ (codes.T - 2.0 ** (bits - 1)) * (64 / 63.5 if bits == 8 else 1)
        torch.testing.assert_close(ops.linear(x, packed, 2), expected)


def test_inputs_are_rounded_to_the_nearest_step(rng):
    x = strided(rng, 9, 70, dtype=torch.float32)
    identity = ops.pack_quantized(
        torch.eye(70, dtype=torch.uint8) + 128, torch.ones(70, 1), None, 8
    )
    error = groups(ops.linear(x, identity, 70) - x).abs()
    sizes = torch.cat([groups(x), groups(x).unflatten(-1, (-1, 2)).sum(-1)], -1).abs()
    assert (error <= sizes.amax(-1, keepdim=True) / 127 * 0.501).all()


def test_weights_are_no_worse_than_rounded_between_their_extremes(rng, dtype, bits):
    weight = strided(rng, 37, 100, dtype=dtype) * torch.logspace(-2, 2, 37)[:, None].to(dtype)
    weight[5] = 0
    error = (restored(ops.pack(weight, bits=bits), weight.shape) - weight).square().mean(1)
    low, high = groups(weight).aminmax(dim=-1)
    step = (high - low) / 15 if bits == 4 else torch.maximum(high, -low) / 127
    assert error[5] == 0
    # Rounding misses by a twelfth of the squared step, on average. The fit at 4 bits does better.
    share = (error / (step.square().repeat_interleave(32, 1)[:, :100].mean(1) / 12)).nanmean()
    assert share < (0.9 if bits == 4 else 1.05)


def test_published_codes_are_kept(rng, bits):
    for inputs, count in ((192, 3), (64, 2), (45, 1)):
        codes = torch.randint(2**bits, (21, inputs), dtype=torch.uint8)
        scales = torch.randn(21, count).half()
        zeros = (
            rng.choice([None, torch.randint(16, (21, count), dtype=torch.uint8)])
            if bits == 4
            else None
        )
        middle = 2.0 ** (bits - 1) if zeros is None else zeros[..., None]
        expected = (codes.view(21, count, -1).float() - middle) * scales[..., None]
        packed = ops.pack_quantized(codes, scales, zeros, bits)
        assert torch.equal(restored(packed, codes.shape), expected.flatten(1))


def test_what_is_not_finite_stays_in_its_row_and_column(rng, bits):
    x, weight = (strided(rng, rows, 70, dtype=torch.float32) for rows in (9, 20))
    x[4, 40], x[6, 0], weight[17, 69] = torch.nan, torch.inf, torch.nan
    bad = torch.zeros(9, 20, dtype=torch.bool)
    bad[4] = bad[6] = bad[:, 17] = True
    assert torch.equal(~ops.linear(x, ops.pack(weight, bits=bits), 20).isfinite(), bad)


def test_bad_calls_raise():
    packed = ops.pack(torch.ones(20, 40), bits=8)
    with pytest.raises(KernelError, match="packed has shape"):
        ops.linear(torch.ones(2, 65), packed, 20)
    with pytest.raises(KernelError, match="packed has shape"):
        ops.linear(torch.ones(2, 40), packed._replace(format=formats.named("int4")), 20)
    with pytest.raises(KernelError, match="format 99 is outside"):
        ops.linear(torch.ones(2, 40), packed._replace(format=packed.format._replace(tag=99)), 20)
    with pytest.raises(KernelError, match="whole number of steps"):
        ops.pack_quantized(torch.ones(2, 96, dtype=torch.uint8), torch.ones(2, 2), None, 8)


def test_experts_are_the_products_of_their_quantized_weights(rng, dtype, bits):
    x, ups, downs = torch.randn(11, 70).to(dtype), torch.randn(5, 80, 70), torch.randn(5, 70, 40)
    weights, ids = ops.route(torch.randn(11, 5), 2, True)
    expected = torch.zeros(11, 70)
    for expert in range(5):
        both = ops.linear(x, ops.pack(ups[expert] / 8, bits=bits), 80, dtype=torch.float32)
        hidden = ops.activation(both[:, :40], Activation.SILU, both[:, 40:]).to(dtype)
        result = ops.linear(hidden, ops.pack(downs[expert] / 6, bits=bits), 70, dtype=torch.float32)
        expected += result * (weights * (ids == expert)).sum(1, keepdim=True)
    stacks = stack(ups / 8, bits), stack(downs / 6, bits)
    assert_close(ops.experts(x, *stacks, 40, weights, ids, Activation.SILU), expected)
