"""Random operands, and the comparison with a float64 reference."""

import torch

from hw_plugin.native import ops


def strided(rng, *shape, dtype, scale=1.0):
    """Unaligned, with NaN between the rows, and ending exactly where its memory does."""
    gap = rng.choice([0, 1, 3])
    whole = torch.full((*shape[:-1], gap + shape[-1]), torch.nan, dtype=dtype)
    return whole[..., gap:].copy_(torch.randn(shape) * scale)


def assert_close(actual, expected, noise=3e-6):
    """Within one rounding to the result's type, plus float32's noise along the way."""
    tolerance = torch.finfo(actual.dtype).eps * 0.51 + noise
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=noise)


def stack(weights, bits=None):
    """Experts' weights, as the kernel takes them."""
    packed = [ops.pack(weight, bits=bits) for weight in weights]
    return packed[0]._replace(data=torch.stack([one.data for one in packed]))
