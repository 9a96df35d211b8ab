"""bfloat16 in 12 bits: every weight comes back, and every product has plain bfloat16's bits."""

import pytest
import torch

from hw_plugin.native import compression, formats, library, ops
from hw_plugin.native.formats import Packed
from hw_plugin.native.library import KernelError

ODD_VALUES = [0.0, -0.0, 1e-40, -9e-41, 3e38, -7e4, 1e-30, torch.inf, -torch.inf, torch.nan]


def compressed(weight, format=None):
    format = format or compression.fitted_format(weight)
    shape, dtype = format.spec(*weight.shape)
    return ops.pack(weight, Packed(torch.empty(shape, dtype=dtype), format))


def bits(values):
    """Which NaN a sum of several gives depends on the order of an instruction's operands."""
    return torch.where(values.isnan(), torch.nan, values).view(torch.int32)


def check(rng, rows, inputs, outputs):
    weight = (torch.randn(outputs, inputs) * rng.choice([0.02, 1])).bfloat16()
    for _ in range(rng.choice([0, 3, outputs, weight.numel() // 8])):
        rare = rng.gauss() * 2.0 ** rng.randint(-40, 9)
        value = rng.choice(ODD_VALUES) if rng.random() < 8 / inputs else rare
        weight[rng.randrange(outputs), rng.randrange(inputs)] = value
    x, packed = torch.randn(rows, inputs).bfloat16(), compressed(weight)
    ours, plain = (
        ops.linear(x, w, outputs, None, torch.float32) for w in (packed, ops.pack(weight))
    )
    assert torch.equal(bits(ours), bits(plain))
    restored = ops.packed_rows(packed, weight.shape, torch.arange(outputs), torch.bfloat16)
    assert torch.equal(restored.view(torch.int16), weight.view(torch.int16))


def test_every_tile_height(rng):
    for rows in [1, 1, 1, *range(15)]:
        check(rng, rows, 4 * rng.randint(1, 25), rng.randint(1, 150))


@pytest.mark.parametrize(
    "shape", [(1, 1284, 67), (3, 644, 70), (13, 324, 33), (193, 40, 49)], ids=str
)
def test_across_the_blocking(rng, shape):
    for _ in range(2):
        check(rng, *shape)


def test_every_bit_pattern_comes_back(rng):
    patterns = torch.randperm(1 << 16).to(torch.int16).view(32, -1)
    weight = patterns.view(torch.bfloat16)
    restored = ops.packed_rows(compressed(weight), weight.shape, torch.arange(32), torch.bfloat16)
    assert torch.equal(restored.view(torch.int16), patterns)


def test_only_a_matrix_that_shrinks_is_compressed(rng):
    plain, usual = formats.named("bfloat16"), (torch.randn(2, 40, 576) * 0.02).bfloat16()
    usual[0, 3] = 0
    chosen = compression.smallest_format(usual, plain)
    assert chosen.name == "compressed_bfloat16"
    assert chosen.panel_bytes(576) < 0.76 * plain.panel_bytes(576)
    assert compression.smallest_format(usual[..., :574], plain) == plain
    usual[1, 39] *= 2.0 ** torch.randint(-60, 60, (576,))
    assert compression.smallest_format(usual, plain) == plain


def test_bad_calls_raise(rng):
    weight = torch.randint(1 << 15, (16, 64), dtype=torch.int16).view(torch.bfloat16)
    format, x = compression.fitted_format(weight), torch.ones(1, 64).bfloat16()
    packed = compressed(weight)
    for message, call in {
        "no room": lambda: compressed(weight, format._replace(header_steps=1)),
        "room for its": lambda: ops.linear(x, packed._replace(data=packed.data[:, :16]), 16),
        "whole steps": lambda: ops.linear(x[:, :62], packed, 16),
        "one type": lambda: ops.linear(x.half(), packed, 16),
        "no headers": lambda: library.call("header_steps", torch.zeros(1).long(), 0, weight),
    }.items():
        with pytest.raises(KernelError, match=message):
            call()
    # Whatever a header holds, nothing outside the tensors is touched.
    for rows in (1, 9):
        assert ops.linear(x.expand(rows, 64), packed._replace(data=packed.data.random_()), 16).any()
