"""Makes quantized weights. Coding, in kernels/isa.h, describes how their records are laid out."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from hw_plugin.native.formats import Format, Packed, named
from hw_plugin.native.library import call

GROUP = 32
TWO_LEVEL_INPUTS = 256  # That share the float16 part of a two-level scale.
# How far a column's scale may be from the median's. Past it, a column is all but unused.
_SCALE_RANGE = 16


class Codes(NamedTuple):
    """Some rows of a weight. What the words and the bytes mean is up to its format."""

    codes: Tensor  # [rows, inputs], one in each byte.
    words: Tensor | None = None  # [rows, ...], in float16: those of each record in turn.
    bytes: Tensor | None = None  # [rows, ...]: those of each group in turn.


def _rows(values: Tensor | None) -> Tensor | None:
    return values if values is None else values.flatten(1).contiguous()


def write(out: Packed, first_row: int, rows: Codes) -> None:
    """Packs codes into `out` from `first_row`. Unwritten rows must be zero bytes, meaning zeros."""
    codes = rows.codes.flatten(1)
    if missing := -codes.shape[1] % out.format.step_inputs:
        codes = pad(codes, (0, missing))
    call("pack_codes", *out.arguments(), first_row, *map(_rows, (codes, rows.words, rows.bytes)))


def pack(format: Format, rows: Codes) -> Packed:
    shape, dtype = format.spec(*rows.codes.flatten(1).shape)
    out = Packed(torch.zeros(shape, dtype=dtype), format)
    write(out, 0, rows)
    return out


def integer_format(bits: int, two_level: bool = False) -> Format:
    return named(f"int{bits}" + "_two_level" * two_level)


def quantize(
    weight: Tensor,
    bits: int,
    input_scales: Tensor | None = None,
    two_level: bool = False,
    paired: bool = False,
) -> Codes:
    """Rounds weight / input_scales to codes of `integer_format(bits, two_level)`.

    With `paired`, each two groups get one scale, which `in_pairs` can then make use of.
    """
    rows, inputs = weight.shape
    records = -(-inputs // integer_format(bits, two_level).step_inputs)
    codes = Codes(
        torch.empty(rows, inputs, dtype=torch.uint8),
        torch.empty(rows, records, dtype=torch.float16),
        torch.empty(rows, inputs // GROUP, dtype=torch.uint8) if two_level else None,
    )
    call("quantize", *codes, weight.contiguous(), input_scales, bits, paired)
    return codes


def in_pairs(weight: Packed) -> Packed:
    """Returns the weight viewed as paired_int8, if it is int8 with one scale per two groups."""
    data, paired = weight.data, named("paired_int8")
    if weight.format.name != "int8" or data.shape[1] % 2:
        return weight
    scales = data[..., : 2 * weight.format.panel_outputs]
    if not scales[:, 0::2].equal(scales[:, 1::2]):
        return weight
    return weight._replace(data=data.view(len(data), -1, paired.step_elements), format=paired)


def column_sizes(pieces: Iterable[Tensor], inputs: int) -> Tensor:
    """Returns each column's RMS relative to the median's, for a weight given in chunks of rows.

    Training leaves small weights on the inputs that are large, and those are the weights whose
    errors matter most. Dividing by these sizes before rounding gives them finer steps.
    """
    sums = torch.zeros(inputs, dtype=torch.float32)
    for piece in pieces:
        call("add_column_squares", sums, piece.contiguous())
    sizes = (sums / sums.median()).sqrt().nan_to_num(1.0)
    return sizes.clamp(1 / _SCALE_RANGE, _SCALE_RANGE)
