import gguf
import pytest
import torch
from torch.nn.functional import pad

from hw_plugin.formats.checkpoints import published
from hw_plugin.formats.gguf import blocks, codebooks
from hw_plugin.formats.sources import Grouped
from hw_plugin.native import formats, library, ops, quantized
from hw_plugin.native.described import Activation
from hw_plugin.native.formats import Packed
from hw_plugin.native.library import KernelError
from hw_plugin.native.quantized import Codes
from tests.kernels.values import assert_close, stack, strided

# Where the float16 factors of each of GGUF's types lie in a block.
FACTORS = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]}
FACTORS |= {"Q4_K": [0, 2], "Q5_K": [0, 2], "MXFP4": [], "IQ1_M": []}
FACTORS |= {"TQ1_0": [52], "TQ2_0": [64]}
# The kind of code, the size of a group, and whether it has a zero point.
GROUPED = {
    "int8_128": ("int8", 128, False),
    "int8_zero": ("int8", 32, True),
    "int4_zero": ("int4", 64, True),
    "int4_zero_128": ("int4", 128, True),
    "float8": ("float8", 128, False),
}


@pytest.fixture(params=[8, 4])
def bits(request):
    return request.param


def gguf_weight(name, outputs, inputs, expand=True):
    """Blocks of random bits, and what the gguf package makes of them."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    stored = torch.randint(256, (outputs * inputs // weights, size), dtype=torch.uint8)
    for at in FACTORS.get(name, [0]):
        stored[:, at : at + 2] = (torch.randn(len(stored), 1) * 1e-3).half().view(torch.uint8)
    if name == "MXFP4":
        stored[:, 0] = torch.randint(115, 125, [len(stored)])
        stored[:2, 0] = torch.tensor([0, 1])  # Subnormal scales.
    if name == "IQ1_M":  # This is the top of its factor, whose exponent must stay small.
        stored[:, 55] &= 0x9F
    stored = stored.view(outputs, -1)
    return blocks.source_of(kind, stored, expand), torch.from_numpy(
        gguf.dequantize(stored.numpy(), kind)
    )


def grouped_weight(name, outputs, inputs):
    kind, size, has_zeros = GROUPED[name]
    top = 16 if kind == "int4" else 256
    codes = torch.randint(top, (outputs, inputs), dtype=torch.uint8)
    scales, groups = torch.randn(outputs, inputs // size) / top, torch.arange(inputs) // size
    zeros = torch.randint(top, scales.shape, dtype=torch.uint8) if has_zeros else None
    if kind == "float8":
        codes[codes & 127 == 127] = 1  # Those are NaN.
        values = codes.view(torch.float8_e4m3fn).float()
    else:
        values = codes.float() - (zeros[:, groups] if has_zeros else top // 2)
        scales = scales.half().float()
    source = Grouped(kind, lambda rows: codes[rows], groups, scales, zeros)
    assert source.select(torch.arange(inputs)).format.name == name
    return source, values * scales[:, groups]


def nvfp4_weight(outputs, inputs):
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    scales = torch.randint(127, (outputs, inputs // 16), dtype=torch.uint8)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([sizes, -sizes])[codes.long()]
    values *= scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
    factor = torch.tensor(3e-4)
    return published.fp4(codes[:, 0::2] | codes[:, 1::2] << 4, scales, factor)[0], values * factor


def any_weight(name, *shape):
    if name == "compact":
        return gguf_weight("IQ2_XS", *shape, expand=False)
    if name == "NVFP4":
        return nvfp4_weight(*shape)
    return (grouped_weight if name in GROUPED else gguf_weight)(name, *shape)


def packed_from(source, outputs, columns):
    chosen = source.select(columns)
    packed = quantized.pack(chosen.format, chosen.read(torch.arange(outputs)))
    return packed._replace(order=chosen.order, input_scales=chosen.input_scales)


def exact_inputs(rng, rows, inputs, dtype=torch.float32, group=32):
    """Whole multiples of each group's step, so that rounding them to 8 bits loses nothing."""
    steps = torch.randint(-127, 128, (rows, inputs))
    steps[:, ::32] = rng.choice([-127, 127])
    first, second = steps[:, : inputs - 1 : 2], steps[:, 1::2]
    second.copy_((first + second).clamp(-127, 127) - first)  # Wide codes need each pair to fit.
    sizes = 2.0 ** torch.randint(-9, -5, (rows, inputs // group + 1)).repeat_interleave(group, 1)
    return strided(rng, rows, inputs, dtype=dtype).copy_(steps * sizes[:, :inputs])


@pytest.mark.parametrize("name", [*blocks.TYPES, *codebooks.TYPES, *GROUPED, "NVFP4"])
def test_a_format_keeps_every_value_and_multiplies_them(rng, name):
    outputs, inputs = 35, 768
    source, values = any_weight(name, outputs, inputs)
    packed = packed_from(source, outputs, torch.arange(inputs))
    assert torch.equal(restored(packed, values.shape), values)
    x = exact_inputs(rng, 13, inputs, group=256 if name.endswith("_K") else 32)
    together = ops.linear(x, packed, outputs)
    noise = 1e-6 * (x.abs() @ values.abs().T).max().item()
    torch.testing.assert_close(
        together.double(), x.double() @ values.double().T, rtol=0, atol=noise
    )
    for rows in range(1, 8):  # Few rows read the records in place.
        assert torch.equal(ops.linear(x[-rows:], packed, outputs), together[-rows:])


@pytest.mark.parametrize("name", codebooks.TYPES)
def test_a_compact_format_is_small_and_gives_the_bits_of_the_expanded_one(name):
    def packed(expand):
        torch.manual_seed(0)
        source, values = gguf_weight(name, 48, 768, expand)
        return packed_from(source, 48, torch.arange(768)), values

    (compact, values), (expanded, _) = packed(False), packed(True)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert compact.data.nbytes <= 1.15 * values.numel() / weights * size
    assert torch.equal(restored(compact, values.shape), values)
    x = torch.randn(13, 768)
    together = ops.linear(x, expanded, 48)
    for rows in (1, 2, 3, 4, 13):
        assert torch.equal(ops.linear(x[-rows:], compact, 48), together[-rows:])


def test_a_bad_codebook_is_refused():
    tag, good = formats.named("iq3_s_compact").tag, torch.zeros(512, 4, dtype=torch.uint8)
    for message, arguments in {
        "has no codebook": (formats.named("iq3_s").tag, good),
        "entries has shape": (tag, good.view(-1, 8)),
        "too long": (tag, good.repeat(9, 1)),
        "place 8 is outside": (tag, good + 8),
    }.items():
        with pytest.raises(KernelError, match=message):
            library.call("load_codebook", *arguments)


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "int4_zero_128", "float8", "NVFP4"])
def test_any_columns_in_any_order(rng, name):
    source, values = any_weight(name, 20, 512)
    for columns in (torch.arange(200, 391), torch.arange(77), torch.randperm(512)[:300]):
        packed, expected = packed_from(source, 20, columns), values[:, columns]
        assert torch.equal(restored(packed, expected.shape), expected)
        # One input in each row, so that it is rounded exactly whichever group it falls in.
        chosen = torch.randint(len(columns), [7])
        x = torch.eye(len(columns))[chosen]
        noise = 1e-5 * expected.abs().max().item()
        torch.testing.assert_close(ops.linear(x, packed, 20), x @ expected.T, rtol=0, atol=noise)


def restored(packed, shape):
    return ops.packed_rows(packed, shape, torch.arange(shape[0]), torch.float32)


def groups(x):
    return pad(x.float(), (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))


def check_product(rng, dtype, bits, rows, inputs, outputs):
    x = exact_inputs(rng, rows, inputs, dtype)
    packed = ops.pack(strided(rng, outputs, inputs, dtype=dtype, scale=inputs**-0.5), bits=bits)
    bias = rng.choice([None, strided(rng, outputs, dtype=dtype)])
    expected = x.double() @ restored(packed, (outputs, inputs)).double().T
    out = ops.linear(x, packed, outputs, bias, torch.float32)
    torch.testing.assert_close(
        out, (expected + (0 if bias is None else bias)).float(), rtol=0, atol=3e-5
    )


def test_paired_scales(rng, dtype):
    outputs, inputs = rng.randint(1, 100), 64 * rng.randint(9, 18)
    weight, int8 = torch.randn(outputs, inputs) / 30, quantized.integer_format(8)
    plain = quantized.pack(int8, quantized.quantize(weight, 8, paired=True))
    packed, values = quantized.in_pairs(plain), restored(plain, weight.shape)
    assert packed.format.name == "paired_int8"
    assert torch.equal(restored(packed, weight.shape), values)
    steps = weight.view(outputs, -1, 64).abs().amax(-1, keepdim=True) / 127
    assert ((values - weight).view(outputs, -1, 64).abs() <= 0.51 * steps + 1e-7).all()
    x = exact_inputs(rng, 21, inputs, dtype, group=64)
    together = ops.linear(x, packed, outputs, dtype=torch.float32)
    torch.testing.assert_close(
        together, (x.double() @ values.double().T).float(), rtol=0, atol=3e-5
    )
    for rows in range(1, 18):
        assert torch.equal(
            ops.linear(x[-rows:], packed, outputs, dtype=torch.float32), together[-rows:]
        )
    x[3, -1], x[5, 0] = torch.nan, torch.inf
    assert (~ops.linear(x, packed, outputs).isfinite()).all(1).nonzero().tolist() == [[3], [5]]
    assert quantized.in_pairs(ops.pack(weight, bits=8)).format == int8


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


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_largest_codes_overflow_nothing(bits):
    codes = torch.tensor([0, 2**bits - 1], dtype=torch.uint8)[:, None].expand(2, 64)
    packed = quantized.pack(formats.named(f"int{bits}"), Codes(codes, torch.ones(2, 2).half()))
    for rows in (2, 18):
        x = torch.tensor([127.0, -127.0]).repeat(rows // 2)[:, None].expand(rows, 64)
        # From 6 bits, each input of a pair is then 63.5 steps, and both round away from zero.
        expected = x @ (codes.T - 2.0 ** (bits - 1)) * (64 / 63.5 if bits > 5 else 1)
        torch.testing.assert_close(ops.linear(x, packed, 2), expected)


@pytest.mark.parametrize(
    ("name", "words", "bytes"),
    [("q2_k", 2, 255), ("q4_k", 2, 63), ("q5_k", 2, 63), ("q3_k", 1, 96), ("q6_k", 1, 0)],
)
def test_the_largest_codes_and_scales_of_a_k_type_overflow_nothing(name, words, bytes):
    codes = torch.tensor([0, 2 ** int(name[1]) - 1], dtype=torch.uint8)[:, None].expand(2, 256)
    scales = torch.ones(2, words).half(), torch.full((2, 16), bytes, dtype=torch.uint8)
    packed = quantized.pack(formats.named(name), Codes(codes, *scales))
    for rows in (2, 18):
        x = torch.tensor([127.0, -127.0]).repeat(rows // 2)[:, None].expand(rows, 256)
        torch.testing.assert_close(ops.linear(x, packed, 2), x @ restored(packed, (2, 256)).T)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_what_is_not_finite_stays_in_its_row_of_a_k_type(rng, name):
    packed = packed_from(any_weight(name, 20, 768)[0], 20, torch.arange(768))
    for rows in (4, 9):
        x = strided(rng, rows, 768, dtype=torch.float32)
        x[1, 255], x[2, 600] = torch.nan, torch.inf
        bad = ~ops.linear(x, packed, 20).isfinite()
        assert bad[1:3].all() and bad.sum() == 40


def test_inputs_are_rounded_to_the_nearest_step(rng):
    x = strided(rng, 9, 70, dtype=torch.float32)
    codes = Codes(torch.eye(70, dtype=torch.uint8) + 128, torch.ones(70, 3).half())
    identity = quantized.pack(formats.named("int8"), codes)
    error = groups(ops.linear(x, identity, 70) - x).abs()
    sizes = torch.cat([groups(x), groups(x).unflatten(-1, (-1, 2)).sum(-1)], -1).abs()
    assert (error <= sizes.amax(-1, keepdim=True) / 127 * 0.501).all()


def test_weights_are_no_worse_than_rounded_between_their_extremes(rng, dtype, bits):
    weight = strided(rng, 37, 100, dtype=dtype) * torch.logspace(-2, 2, 37)[:, None].to(dtype)
    weight[5] = 0
    error = (restored(ops.pack(weight, bits=bits), weight.shape) - weight).square().mean(1)
    low, high = groups(weight).aminmax(dim=-1)
    step = torch.maximum(high, -low) / (2 ** (bits - 1) - 1)
    assert error[5] == 0
    # Rounding misses by a twelfth of the squared step, on average. The fit at 4 bits does better.
    share = (error / (step.square().repeat_interleave(32, 1)[:, :100].mean(1) / 12)).nanmean()
    assert share < (0.8 if bits == 4 else 1.05)


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_rounding_does_not_shrink_the_weights(rng, bits):
    weight = strided(rng, 37, 1024, dtype=torch.float32)
    rounded = restored(ops.pack(weight, bits=bits), weight.shape)
    # Least squares alone gives 0.993 at 4 bits, and 0.9996 at 6.
    assert abs((rounded * weight).sum() / weight.square().sum() - 1) < 1e-4


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_two_level_scales_lose_next_to_nothing(rng, bits):
    sizes = torch.logspace(-2.5, 1, 19)[:, None] * 2.0 ** (torch.arange(512) // 32 % 3)
    weight = strided(rng, 19, 512, dtype=torch.float32).mul_(sizes)
    weight[3, :256] = weight[4, 32:64] = 0
    codes, scales, multipliers = stored = quantized.quantize(weight, bits, two_level=True)
    steps = scales.float().repeat_interleave(8, 1) * (multipliers - 128.0)
    values = (codes - 2.0 ** (bits - 1)) * steps.repeat_interleave(32, 1)
    packed = quantized.pack(quantized.integer_format(bits, True), stored)
    assert torch.equal(restored(packed, weight.shape), values)
    assert not values[weight == 0].any()
    plain = restored(ops.pack(weight, bits=bits), weight.shape)
    assert ((values - weight).norm(dim=1) < 1.1 * (plain - weight).norm(dim=1)).all()
    x = exact_inputs(rng, 13, 512)
    together = ops.linear(x, packed, 19)
    assert ((together - x @ values.T).abs() <= 1e-6 * (x.abs() @ values.abs().T)).all()
    assert torch.equal(ops.linear(x[:1], packed, 19), together[:1])
    weight[7, 300] = torch.nan
    scales = quantized.quantize(weight, bits, two_level=True).words
    assert scales.isnan().nonzero().tolist() == [[7, 1]]
    with pytest.raises(KernelError, match="a multiple of 256 inputs"):
        quantized.quantize(weight[:, :288], bits, two_level=True)


def test_columns_of_uneven_size_are_rounded_each_to_its_own(rng, dtype):
    sizes = 2.0 ** torch.randint(-3, 4, [70])
    weight = (torch.randn(300, 70) * sizes * torch.logspace(-2, 0, 300)[:, None]).to(dtype)
    found = quantized.column_sizes(weight.split(99), 70)
    shares = weight.double().square() / weight.double().square().mean(1, keepdim=True)
    assert_close(found, (shares.sum(0) / shares.sum(0).median()).sqrt().clamp(1 / 16, 16), 1e-5)
    data = quantized.pack(formats.named("int4"), quantized.quantize(weight, 4, found)).data
    scaled = restored(Packed(data, formats.named("int4"), None, found), weight.shape)
    errors = ((scaled - weight).square().sum(0) / weight.float().square().sum(0)).sqrt()
    assert errors.max() < 0.2  # Without the sizes, the smallest columns round to zero.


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
    codes, scales = torch.ones(20, 64, dtype=torch.uint8), torch.ones(20, 2).half()
    order = torch.arange(40).int()
    for message, call in {
        "words has shape": lambda: quantized.write(packed, 0, Codes(codes, scales[:, :1])),
        "other scales": lambda: quantized.write(packed, 0, Codes(codes, scales, codes)),
        "rows are not in packed": lambda: quantized.write(packed, 13, Codes(codes, scales)),
        "packed from codes": lambda: library.call("pack", *packed.arguments(), torch.ones(20, 40)),
        "input_scales has shape": lambda: ops.linear(
            torch.ones(2, 40), packed._replace(input_scales=torch.ones(39)), 20
        ),
        "only quantized": lambda: ops.linear(
            torch.ones(2, 40), ops.pack(torch.ones(20, 40))._replace(order=order), 20
        ),
    }.items():
        with pytest.raises(KernelError, match=message):
            call()
    # An index that x lacks reads as zero.
    assert not ops.linear(torch.ones(2, 9), packed._replace(order=order + 9), 20).any()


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


def test_an_experts_three_matrices_may_differ_in_format_and_order(rng):
    def stacked(name, outputs, columns):
        each = [
            packed_from(any_weight(name, outputs, 256)[0], outputs, columns()) for _ in range(3)
        ]
        fields = [None if x[0] is None else torch.stack(x) for x in [*zip(*each, strict=True)][2:]]
        return Packed(torch.stack([one.data for one in each]), each[0].format, *fields)

    gates = stacked("compact", 40, lambda: torch.randperm(256)[:70])
    ups = stacked("NVFP4", 40, lambda: torch.arange(70))
    downs = stacked("Q3_K", 70, lambda: torch.randperm(256)[:40])
    x, biases = torch.randn(9, 70), (torch.randn(3, 80), torch.randn(3, 70))
    weights, ids = ops.route(torch.randn(9, 3), 2, True)
    expected = torch.zeros(9, 70)
    for e in range(3):
        gate = ops.linear(x, gates.at(e), 40, biases[0][e, :40])
        hidden = ops.activation(
            gate, Activation.SILU, ops.linear(x, ups.at(e), 40, biases[0][e, 40:])
        )
        result = ops.linear(hidden, downs.at(e), 70, biases[1][e])
        expected += result * (weights * (ids == e)).sum(1, keepdim=True)
    found = ops.experts(x, gates, downs, 40, weights, ids, Activation.SILU, None, biases, ups)
    assert_close(found, expected)
