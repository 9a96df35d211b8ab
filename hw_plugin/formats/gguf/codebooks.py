"""GGUF's IQ1, IQ2, IQ3 and TQ types, which we hold either compact or expanded.

kernels/simd/formats/codebooks.h and ternary.h describe the formats.
"""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from hw_plugin.config import settings, slow_paths
from hw_plugin.formats.sources import pack_bits, unpack_bits
from hw_plugin.host import Host
from hw_plugin.native import formats, library
from hw_plugin.native.quantized import Codes

BLOCK = 256
# With more, each core gets so little of the memory's rate that it has time to look entries up.
_MOST_THREADS_TO_EXPAND = 8


class Entries(NamedTuple):
    """Blocks of an IQ type, each a row. An index is its low byte and its high bits."""

    low: Tensor
    high: Tensor | None
    signs: Tensor | None  # A bit for each weight.
    scales: Tensor  # For each span, the n of 2n + 1.
    factor: Tensor  # The two bytes of a float16.


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns the lowest `count` bit fields of each word."""
    shifts = torch.arange(count, dtype=words.dtype) * bits
    return (words[..., None] >> shifts & (1 << bits) - 1).byte().flatten(1)


def _with_eighth_sign(signs: Tensor) -> Tensor:
    """Adds an eighth sign bit to seven, so that the number of negative weights is even."""
    parity = signs ^ signs >> 4
    parity ^= parity >> 2
    return signs | (parity ^ parity >> 1) << 7


def _words(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return stored.flatten(1).clone(memory_format=torch.contiguous_format).view(dtype)


def _signs_and_scales(stored: Tensor) -> tuple[Tensor, Tensor]:
    words = _words(stored, torch.int32)
    return _with_eighth_sign(_fields(words, 7, 4)), _fields(words >> 28, 4, 1)


def _iq1_s(blocks: Tensor) -> Entries:
    factor, low, rest = blocks.split([2, 32, 16], 1)
    words = _words(rest, torch.int16)
    lowered = (words < 0).byte().repeat_interleave(4, 1)
    return Entries(
        low, _fields(words, 3, 4) | lowered * 8, None, _fields(words >> 12, 3, 1), factor
    )


def _iq1_m(blocks: Tensor) -> Entries:
    low, high, rest = blocks.split([32, 16, 8], 1)
    words = _words(rest, torch.int16)
    factor = pack_bits(_fields(words >> 12, 4, 1), 4)
    return Entries(low, unpack_bits(high, 4), None, _fields(words, 3, 4), factor)


def _iq2_xxs(blocks: Tensor) -> Entries:
    low, rest = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return Entries(low.flatten(1), None, *_signs_and_scales(rest), blocks[:, :2])


def _iq2_xs(blocks: Tensor) -> Entries:
    factor, pairs, scales = blocks.split([2, 64, 8], 1)
    low, rest = pairs[:, 0::2], pairs[:, 1::2]
    return Entries(low, rest & 1, _with_eighth_sign(rest >> 1), unpack_bits(scales, 4), factor)


def _iq2_s(blocks: Tensor) -> Entries:
    factor, low, signs, high, scales = blocks.split([2, 32, 32, 8, 8], 1)
    return Entries(low, unpack_bits(high, 2), signs, unpack_bits(scales, 4), factor)


def _iq3_xxs(blocks: Tensor) -> Entries:
    factor, low, rest = blocks.split([2, 64, 32], 1)
    return Entries(low, None, *_signs_and_scales(rest), factor)


def _iq3_s(blocks: Tensor) -> Entries:
    factor, low, high, signs, scales = blocks.split([2, 64, 8, 32, 4], 1)
    return Entries(low, unpack_bits(high, 1), signs, unpack_bits(scales, 4), factor)


@functools.cache
def _codebook(name: str) -> Tensor:
    """Returns a type's codebook, [entries, inputs], as indices into its table of values."""
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    places = torch.from_numpy(np.searchsorted(kind.grid_map, kind.grid[0, 0])).byte()
    # The bit which says that an eighth comes off the values becomes the highest of the index.
    return torch.cat([places, places | 4]) if name.startswith("IQ1") else places


def _expanded(name: str, blocks: Tensor) -> Codes:
    low, high, signs, scales, factor = _ENTRIES[name](blocks)
    book = _codebook(name)
    indices = low.int() if high is None else low.int() | high.int() << 8
    whole_entries = book.view(torch.int64 if book.shape[1] == 8 else torch.int32).flatten()
    codes = whole_entries.index_select(0, indices.flatten()).view(torch.uint8).view(-1, BLOCK)
    if signs is not None:
        codes |= unpack_bits(signs, 1) * (4 if book.shape[1] == 8 else 8)
    return Codes(codes, _words(factor, torch.float16), 2 * scales + 1)


def _compact(name: str, blocks: Tensor) -> Codes:
    low, high, signs, scales, factor = _ENTRIES[name](blocks)
    parts = [low.unflatten(1, (8, -1))]
    if high is not None:
        bits = len(_codebook(name)).bit_length() - 9
        fields = high.unflatten(1, (8, -1))
        parts.append(
            pack_bits(torch.nn.functional.pad(fields, (0, -fields.shape[2] % (8 // bits))), bits)
        )
    if name == "IQ1_S":
        factor = torch.cat([factor, pack_bits(2 * scales + 1, 4)], 1)
    else:
        parts.append((2 * scales + 1 if scales.shape[1] == 8 else pack_bits(scales, 4))[..., None])
    codes = blocks.new_zeros(len(blocks), BLOCK) if signs is None else unpack_bits(signs, 1)
    return Codes(codes, _words(factor, torch.float16), torch.cat(parts, 2))


def _tq2_0(blocks: Tensor) -> Codes:
    codes = unpack_bits(blocks[:, :64], 2).view(-1, 2, 32, 4).mT
    return Codes(codes.flatten(1), _words(blocks[:, 64:], torch.float16))


def _tq1_0(blocks: Tensor) -> Codes:
    """Unpacks TQ1_0 blocks. A byte is a fraction of 256, whose first base-3 digits are codes."""
    *runs, factor = blocks.split([32, 16, 4, 2], 1)
    fractions = [run * 3**i for run, n in zip(runs, (5, 5, 4), strict=True) for i in range(n)]
    return Codes((torch.cat(fractions, 1).short() * 3 >> 8).byte(), _words(factor, torch.float16))


def _tq1_0_compact(blocks: Tensor) -> Codes:
    codes, factor, _ = _tq1_0(blocks)
    quads = codes.view(-1, 8, 8, 4)
    number = sum(quads[:, :, i].int() * 3 ** (4 - i) for i in range(5))
    line = torch.as_tensor((number * 256 + 242) // 243).byte() ^ 128
    bits = unpack_bits(line, 1).view(-1, 8, 4, 8).mT
    return Codes(bits.flatten(1), factor, pack_bits(quads[:, :, 5:], 2))


_ENTRIES = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
# Each type's expanded format.
TYPES = {name: name.lower() for name in (*_ENTRIES, "TQ2_0")} | {
    "IQ2_XS": "iq2_s",
    "TQ1_0": "tq2_0",
}


def _format(name: str, expand: bool) -> str:
    return TYPES[name] if expand or name == "TQ2_0" else f"{name.lower()}_compact"


def reader(name: str, expand: bool) -> tuple[str, Callable[[Tensor], Codes]]:
    """Returns our format for a type, and the function that unpacks its [blocks, bytes]."""
    format = _format(name, expand)
    if name == "TQ2_0":
        return format, _tq2_0
    if name == "TQ1_0":
        return format, _tq1_0 if expand else _tq1_0_compact
    if not expand:
        library.call("load_codebook", formats.named(format).tag, _codebook(name))
    return format, functools.partial(_expanded if expand else _compact, name)


# Once for a model, so that reloading it cannot change its formats.
@functools.cache
def _expanding_pays(size: int) -> bool:
    """Tells whether to expand the weights, given their total expanded size on this host."""
    host = Host()
    if host.threads() > _MOST_THREADS_TO_EXPAND:
        return False
    needed = 2 * size  # The other half is for the KV cache.
    if not (fits := needed <= host.memory().free):
        slow_paths.note(
            "The file's IQ and TQ weights stay compact, which decodes more slowly on few cores. "
            f"They are expanded where {needed / 2**30:.1f} GiB are free."
        )
    return fits


def held_bytes(tensor: gguf.ReaderTensor, expand: bool) -> int:
    if tensor.tensor_type.name not in TYPES:
        return int(tensor.n_bytes)
    format = formats.named(_format(tensor.tensor_type.name, expand))
    return format.panel_bytes(int(tensor.n_elements)) // format.panel_outputs


def should_expand(tensors: Collection[gguf.ReaderTensor]) -> bool:
    if (mode := settings.expand_iq()) != "auto":
        return mode == "on"
    config = get_current_vllm_config_or_none()
    copies = max(1, config.parallel_config.data_parallel_size_local) if config else 1
    compact, size = (sum(held_bytes(each, expand) for each in tensors) for expand in (False, True))
    return size > compact and _expanding_pays(copies * size)
