"""Lays out weights that are already quantized, with the same codes, zeros and scales."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hw_plugin.native.ops import PANEL, QUANT_GROUP

_ZERO_STEPS = 16


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Of int32 that hold their codes along the last dimension, lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def from_codes(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
    """A weight is (code - zero) * scale.

    `codes` is [outputs, inputs]. The others are [outputs, groups], for one group or for groups
    that are multiples of ours. With no `zeros`, the zero is the middle code, as always at 8 bits.
    """
    outputs, inputs = codes.shape
    groups, rows = -(-inputs // QUANT_GROUP), -outputs % PANEL

    def per_record(values: Tensor) -> Tensor:
        values = pad(values.repeat_interleave(groups // values.shape[1], 1), (0, 0, 0, rows))
        return values.view(-1, PANEL, groups).transpose(1, 2).contiguous().view(torch.uint8)

    codes = pad(codes, (0, -inputs % QUANT_GROUP, 0, rows)).reshape(-1, PANEL, groups, QUANT_GROUP)
    parts = [per_record(scales.half())]
    if bits == 4:
        low, high = codes.chunk(2, -1)
        codes = low | high << 4
        zeros = torch.full(scales.shape, 8, dtype=torch.uint8) if zeros is None else zeros
        parts.append(per_record(zeros * _ZERO_STEPS))
    lines = codes.unflatten(-1, (-1, 4)).permute(0, 2, 3, 1, 4).flatten(2)
    return torch.cat([lines, *parts], -1)
