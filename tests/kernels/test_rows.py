import pytest
import torch
import torch.nn.functional as F

from hw_plugin.native import ops
from hw_plugin.native.described import Activation, Arithmetic
from hw_plugin.native.library import FLOAT_TYPES, KernelError, call
from tests.kernels.values import assert_close, strided

ACTIVATIONS = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.RELU: F.relu,
    Activation.RELU2: lambda x: F.relu(x) ** 2,
    Activation.TANH: torch.tanh,
    Activation.SIGMOID: torch.sigmoid,
    Activation.COS: torch.cos,
    Activation.SIN: torch.sin,
}


def shapes(rng):
    yield from [(0, 5), (1, 1), (300, 37), (2, 5001)]
    for dims in range(4):
        yield (*(rng.randint(1, 4) for _ in range(dims)), rng.randint(2, 100))


def test_pooling(rng, dtype):
    for width in (1, 37, 384):
        lengths = [rng.randint(1, 60) for _ in range(9)]
        x = strided(rng, sum(lengths), width, dtype=dtype)
        means = torch.stack([part.double().mean(0) for part in x.split(lengths)])
        assert_close(ops.segment_means(x, torch.tensor(lengths)), means)
        x[0] = 0
        assert_close(ops.normalize(x), F.normalize(x.double()))
        for wrong in ([0], [-1], [len(x), 1]):
            with pytest.raises(KernelError, match="each length"):
                ops.segment_means(x, torch.tensor(wrong))


def test_norms(rng, dtype):
    for shape in shapes(rng):
        x, residual = (strided(rng, *shape, dtype=dtype, scale=4) for _ in range(2))
        weight, bias = (strided(rng, shape[-1], dtype=rng.choice(FLOAT_TYPES)) for _ in range(2))
        size, exact = shape[-1:], x.double()
        assert_close(ops.rms_norm(x, None, 1e-5), F.rms_norm(exact, size, None, 1e-5))
        out, total = ops.add_rms_norm(x, residual, weight, 0.1)
        assert_close(total, exact + residual)
        assert_close(out, F.rms_norm(total.double(), size, weight.double(), 0.1))
        assert torch.equal(out, ops.rms_norm(total, weight, 0.1))
        expected = F.layer_norm(exact, size, weight.double(), bias.double(), 0.1)
        assert_close(ops.layer_norm(x, weight, bias, 0.1), expected)


@pytest.mark.parametrize("function", Activation, ids=lambda function: function.name)
def test_activations(rng, dtype, function):
    for shape in shapes(rng):
        x = strided(rng, *shape, dtype=dtype, scale=rng.choice([0.1, 3, 40]))
        gated = rng.choice([None, strided(rng, *shape, dtype=dtype, scale=0.3)])
        expected = ACTIVATIONS[function](x.double()) * (1 if gated is None else gated)
        assert_close(ops.activation(x, function, gated), expected)
    assert ops.activation(torch.full((1,), torch.nan, dtype=dtype), function).isnan()


@pytest.mark.parametrize("neox", [True, False])
def test_rotary(rng, dtype, neox):
    for _ in range(12):
        tokens, heads, half = rng.choice([1, 7, 90]), rng.randint(1, 3), rng.randint(1, 40)
        size = 2 * half + rng.choice([0, 0, 5])
        x = strided(rng, tokens, heads * size, dtype=dtype)
        table = strided(rng, 50, 2 * half, dtype=rng.choice(FLOAT_TYPES))
        positions = torch.randint(50, (tokens,))
        expected = x.double().reshape(tokens, heads, size).clone()
        cos, sin = table.double()[positions, None].chunk(2, -1)
        rotated = expected[..., : 2 * half]
        a, b = rotated.chunk(2, -1) if neox else (rotated[..., ::2], rotated[..., 1::2])
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        assert_close(ops.rotary(x, positions, size, table, neox), expected.flatten(1))


def test_rotate_halves(rng, dtype):
    for _ in range(12):
        shape = rng.choice([1, 7, 90]), rng.randint(1, 3), 2 * rng.randint(1, 40)
        x, out = (strided(rng, *shape, dtype=dtype) for _ in range(2))
        cos, sin = (strided(rng, shape[0], shape[2], dtype=dtype) for _ in range(2))
        call("rotate_halves", out, x, cos, sin)
        a, b = x.chunk(2, -1)
        assert torch.equal(out, x * cos[:, None] + torch.cat([-b, a], -1) * sin[:, None])


def test_arithmetic(rng, dtype):
    for operation, exact in zip(
        Arithmetic, (torch.add, torch.sub, torch.mul, torch.div), strict=True
    ):
        for shape in shapes(rng):
            a, b, out = (strided(rng, *shape, dtype=dtype) for _ in range(3))
            b = b.abs() + 0.5
            a, b = (rng.choice([x, x[..., :1], x[:1]]).expand(shape) for x in (a, b))
            call("arithmetic", out, a, b, 0.0, operation)
            assert_close(out, exact(a.double(), b.double()))
            call("arithmetic", out, a, None, 1.25, operation)
            assert_close(out, exact(a.double(), 1.25))


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_are_exactly_torchs(narrow):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow)
    wide = torch.empty(len(every))
    call("copy", wide, every)
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
    # Every value, every tie between two neighbours, and what lies just beside each tie.
    ties = ((wide[:-1].double() + wide[1:].double()) / 2).float()
    x = torch.cat([wide, ties, ties.nextafter(wide[1:]), ties.nextafter(wide[:-1]), wide * 1.0004])
    out = torch.empty(len(x), dtype=narrow)
    call("copy", out, x)
    torch.testing.assert_close(out, x.to(narrow), rtol=0, atol=0, equal_nan=True)


def test_copies_and_lookups(rng, dtype):
    ids = torch.randint(9, (3, 11), dtype=torch.int32)[:, 2:]
    for x, to in ((ids, torch.int32), (ids, torch.int64), (ids.long(), torch.float32)):
        call("copy", out := torch.empty(x.shape, dtype=to), x)
        assert torch.equal(out, x.to(to))
    table, out = (strided(rng, 9, 21, dtype=dtype) for _ in range(2))
    call("gather_rows", out, table, ids[0])
    assert torch.equal(out, table[ids[0]])


def test_bad_calls_raise():
    x, positions = torch.ones(2, 8), torch.tensor([0, 4])
    for message, bad in {
        "weight has shape": lambda: ops.rms_norm(x, torch.ones(7), 0.1),
        "residual has shape": lambda: ops.add_rms_norm(x, x[:1], None, 0.1),
        "position 4 is outside": lambda: ops.rotary(x, positions, 8, torch.ones(4, 8), True),
        "at most the head size": lambda: ops.rotary(x, positions, 4, torch.ones(5, 8), True),
        "cos has shape": lambda: call("rotate_halves", x[:, None], x[:, None], x[:1], x),
        "gated has shape": lambda: ops.activation(x, Activation.SILU, x[:, :4]),
        "activation 99 is outside": lambda: ops.activation(x, 99),
        "1 to 4 dimensions": lambda: ops.activation(torch.ones([1] * 5), Activation.SILU),
        "b has shape": lambda: call("arithmetic", x, x, x[:1], 0.0, 0),
        "no conversion": lambda: call("copy", x.int(), x),
        "id 4 is outside": lambda: call("gather_rows", x, torch.ones(4, 8), positions),
    }.items():
        with pytest.raises(KernelError, match=message):
            bad()


def test_the_usual_norm_has_the_bits_of_the_general_one(rng, dtype):
    x, residual = (strided(rng, 5, 160, dtype=dtype, scale=4) for _ in range(2))
    weight = strided(rng, 160, dtype=dtype)
    usual = ops.add_rms_norm(x, residual, weight, 1e-5)
    assert torch.equal(usual[1], (x.float() + residual.float()).to(dtype))
    general = torch.empty_like(usual[0])  # A bias rules the usual one out.
    call("norm", general, None, usual[1], None, weight, torch.zeros(160), 1e-5, False)
    assert torch.equal(usual[0], general)
