"""GGUF's types of tensor. Each type's blocks are taken apart into the codes and the scales of the
format in kernels/simd/formats/ that holds the same values.
"""

import math
import warnings
from collections.abc import Callable

import gguf
import numpy as np
import torch
from torch import Tensor

from hw_plugin.config import slow_paths
from hw_plugin.formats.gguf import codebooks
from hw_plugin.formats.lazy import LazyWeight
from hw_plugin.formats.sources import Blocked, Floats, Source, take, unpack_bits
from hw_plugin.native import quantized
from hw_plugin.native.library import call
from hw_plugin.native.quantized import Codes

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _spread(packed: Tensor, bits: int, width: int) -> Tensor:
    """Unpacks codes to one per byte. Each `width` bytes hold `width` codes in their lowest bits,
    and later codes above them."""
    codes = packed.new_empty(len(packed), packed.shape[1] * 8 // bits)
    call("spread_bits", codes, packed, bits, width, 0)
    return codes


def _joined(low: Tensor, low_bits: int, high: Tensor, bits: int, width: int) -> Tensor:
    """Adds to codes their high bits, which are packed as for `_spread`."""
    call("spread_bits", low, high, bits, width, low_bits)
    return low


def _halves(stored: Tensor) -> Tensor:
    return stored.contiguous().view(torch.float16)


def _factors(stored: Tensor) -> Tensor:
    """Returns a K type's scale and minimum factors, the latter negated as we add the minimum."""
    return (stored.view(torch.int32) ^ -(1 << 31)).view(torch.float16)


def _four_bits(blocks: Tensor) -> Codes:
    return Codes(_spread(blocks[:, -16:], 4, 16), _halves(blocks[:, :-16]))


def _five_bits(blocks: Tensor) -> Codes:
    codes = _spread(blocks[:, -16:], 4, 16) | unpack_bits(blocks[:, -20:-16], 1) * 16
    return Codes(codes, _halves(blocks[:, :-20]))


def _q8_0(blocks: Tensor) -> Codes:
    return Codes(blocks[:, 2:] ^ 128, _halves(blocks[:, :2]))


def _mxfp4(blocks: Tensor) -> Codes:
    return Codes(_spread(blocks[:, 1:], 4, 16), bytes=blocks[:, :1])


def _q2_k(blocks: Tensor) -> Codes:
    scales, codes, factors = blocks.split([16, 64, 4], 1)
    return Codes(_spread(codes, 2, 32), _factors(factors), scales)


def _q3_k(blocks: Tensor) -> Codes:
    high, low, scales_low, scales_high, factor = blocks.split([32, 64, 8, 4, 2], 1)
    scales = _spread(scales_low, 4, 8) | _spread(scales_high, 2, 4) * 16
    # The file's scales are 32 too large, and ours 128.
    return Codes(_joined(_spread(low, 2, 32), 2, high, 1, 32), _halves(factor), scales + 96)


def _q4_k(blocks: Tensor) -> Codes:
    """Unpacks blocks of Q4_K, or of Q5_K, which has a plane of high bits before the low ones."""
    codes = _spread(blocks[:, -128:], 4, 32)
    if blocks.shape[1] > 144:
        _joined(codes, 4, blocks[:, 16:48], 1, 32)
    call("k_scales", scales := blocks.new_empty(len(blocks), 16), blocks[:, 4:16])
    return Codes(codes, _factors(blocks[:, :4]), scales)


def _q6_k(blocks: Tensor) -> Codes:
    low, high, scales, factor = blocks.split([128, 64, 16, 2], 1)
    return Codes(_joined(_spread(low, 4, 64), 4, high, 2, 32), _halves(factor), scales ^ 128)


def _iq4_xs(blocks: Tensor) -> Codes:
    factor, scales_high, scales_low, codes = blocks.split([2, 2, 4, 128], 1)
    scales = unpack_bits(scales_low, 4) | unpack_bits(scales_high, 2) * 16
    return Codes(_spread(codes, 4, 16), _halves(factor), scales + 96)


# For each type, our format, and what takes [blocks, bytes] apart.
TYPES: dict[str, tuple[str, Callable[[Tensor], Codes]]] = {
    "Q8_0": ("int8", _q8_0),
    "Q4_0": ("int4", _four_bits),
    "Q4_1": ("q4_1", _four_bits),
    "Q5_0": ("int5", _five_bits),
    "Q5_1": ("q5_1", _five_bits),
    "Q2_K": ("q2_k", _q2_k),
    "Q3_K": ("q3_k", _q3_k),
    "Q4_K": ("q4_k", _q4_k),
    "Q5_K": ("q5_k", _q4_k),
    "Q6_K": ("q6_k", _q6_k),
    "IQ4_NL": ("iq4_nl", _four_bits),
    "IQ4_XS": ("iq4_xs", _iq4_xs),
    "MXFP4": ("mxfp4", _mxfp4),
}


def can_read(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def source_of(kind: gguf.GGMLQuantizationType, stored: Tensor, expand: bool) -> Source:
    """Returns a Source for `stored`, [rows, bytes]. `expand` applies to codebooks.py's types."""
    if kind.name in _FLOATS:
        return Floats(stored.view(_FLOATS[kind.name]))
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    inputs = stored.shape[1] // size * weights
    if kind.name in TYPES or kind.name in codebooks.TYPES:
        format, take_apart = TYPES.get(kind.name) or codebooks.reader(kind.name, expand)

        def read(rows: Tensor) -> Codes:
            parts = take_apart(take(stored, rows).reshape(-1, size))
            return Codes(*(x if x is None else x.reshape(len(rows), -1) for x in parts))  # type: ignore[arg-type]

        return Blocked(format, inputs, read)

    def restore(rows: Tensor) -> Codes:
        slow_paths.note(
            f"GGUF's type {kind.name} is restored to 8 bits, which take more memory and time. "
            "A file of K or IQ types runs at its own size."
        )
        values = gguf.dequantize(take(stored, rows).numpy(), kind)
        return quantized.quantize(torch.from_numpy(values), 8)

    return Blocked("int8", inputs, restore)


def tensor_of(stored: gguf.ReaderTensor, expand: bool) -> Tensor:
    """Returns a LazyWeight, or a view of the file for floats that are not 2-D or 3-D."""
    shape = stored.shape.tolist()[::-1]
    with warnings.catch_warnings(action="ignore"):  # That the mapping is read-only.
        data = torch.from_numpy(stored.data).reshape(math.prod(shape[:-1]), -1).view(torch.uint8)
    source = source_of(stored.tensor_type, data, expand)
    if isinstance(source, Floats) and len(shape) not in (2, 3):
        return source.weights.view(shape)
    return LazyWeight.of(source, shape, torch.float32)
