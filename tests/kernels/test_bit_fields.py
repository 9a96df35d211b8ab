import pytest
import torch

from hw_plugin.native.library import KernelError, call


def random_bytes(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()


@pytest.mark.parametrize(
    ("bits", "width", "shift"), [(4, 32, 0), (1, 32, 4), (2, 16, 6), (2, 4, 0), (4, 1, 3)]
)
def test_spreading_bits(bits, width, shift):
    packed = random_bytes(700, 71)[:, 3:67]
    before = random_bytes(700, 64 * 8 // bits) % (1 << shift) if shift else None
    lines = packed.reshape(700, -1, 1, width)
    codes = (lines >> torch.arange(0, 8, bits).byte()[:, None] & (1 << bits) - 1).flatten(1)
    out = before.clone() if shift else torch.full_like(codes, 255)
    call("spread_bits", out, packed, bits, width, shift)
    assert out.equal(before | codes << shift if shift else codes)


def test_the_scales_of_a_k_type():
    pairs = random_bytes(700, 8, 2) % 64
    first, second = pairs[:, :4].mT, pairs[:, 4:].mT
    nibbles = second[:, 0] & 15 | second[:, 1] << 4
    packed = torch.cat([(first | second >> 4 << 6).flatten(1), nibbles], 1)
    call("k_scales", out := torch.empty(700, 16, dtype=torch.uint8), packed)
    assert out.equal(pairs.flatten(1))


def test_bad_calls_raise():
    out, packed = random_bytes(2, 16), random_bytes(2, 8)
    for arguments in ((3, 8, 0), (2, 8, 0), (4, 3, 0), (4, 0, 0), (4, 8, 5)):
        with pytest.raises(KernelError):
            call("spread_bits", out, packed, *arguments)
    with pytest.raises(KernelError, match="packed"):
        call("k_scales", out, packed)
