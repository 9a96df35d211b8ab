"""What the readers of published checkpoints share."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from hw_plugin.formats.lazy import LazyWeight
from hw_plugin.formats.sources import Blocked, Grouped, Source, take, unpack_bits
from hw_plugin.native.quantized import GROUP, Codes

Weights = Iterable[tuple[str, Tensor]]
Stored = dict[str, Tensor]
# The name of the weight that some stored tensors stand for, its source and its shape.
Found = tuple[str, Source, Sequence[int]]

# We round activations ourselves, more finely, and choose the KV cache's scales as we go.
_UNUSED = (
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "output_scale"),
    *("activation_scale", "kv_scale", "qscale_act"),
    *(f"{part}_{what}" for part in "qkv" for what in ("scale", "zero_point")),
)


def gather(
    weights: Weights, find: Callable[[str, Stored], Found | None], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yields the checkpoint's tensors as if unquantized, with a LazyWeight for each packed one.

    `find` is given each name, and takes out of the dictionary all the tensors of a weight whose
    codes have that name. They may lie in any of the files, which are mapped and not read here.
    """
    stored = {name: x for name, x in weights if name.rpartition(".")[2] not in _UNUSED}
    for name in list(stored):
        if found := name in stored and find(name, stored):
            stored[found[0]] = LazyWeight.of(found[1], found[2], dtype)
    # In order, so that each layer is complete, and can be packed, before the next begins.
    for name in sorted(stored):
        yield name, stored.pop(name)


def unsupported_integers(bits: int, group: int | None) -> Iterator[str]:
    if bits not in (4, 8):
        yield f"{bits}-bit weights"
    if group and group != -1 and group % GROUP:
        yield f"groups of {group}"


def even_groups(inputs: int, count: int, size: int | None = None) -> Tensor:
    """Returns each column's group, of `count`. The last is short unless `size` divides a row."""
    if not size or size < 0 or -(-inputs // size) != count:
        size = -(-inputs // count)
    return torch.arange(inputs) // size


def bytes_with_scales(codes: Tensor, scales: Tensor, block: Sequence[int] | None = None) -> Grouped:
    """Returns a Source for int8 or FP8 codes, scaled per tensor, per row or per block.

    They may be a stack of matrices. `block` has a block's rows and columns.
    """
    *stack, outputs, inputs = codes.shape
    matrices, (height, width) = stack[0] if stack else 1, block or (None, None)
    if scales.dtype == torch.uint8:  # Exponents of two.
        scales = scales.view(torch.float8_e8m0fnu)
    columns = scales.shape[-1] if scales.dim() == codes.dim() else 1
    scales = scales.float().reshape(matrices if scales.numel() > 1 else 1, -1, columns)
    by_row = scales[:, even_groups(outputs, scales.shape[1], height)].expand(matrices, -1, -1)
    flat, is_integer = codes.view(torch.uint8).flatten(0, -2), codes.dtype == torch.int8

    def read(rows: Tensor) -> Tensor:
        return take(flat, rows) ^ 128 if is_integer else take(flat, rows)

    kind = "int8" if is_integer else "float8"
    return Grouped(kind, read, even_groups(inputs, columns, width), by_row.flatten(0, 1))


def fp4(packed: Tensor, scales: Tensor, factor: Tensor | None = None) -> tuple[Blocked, list[int]]:
    """Returns a Source and its shape for MXFP4, or NVFP4 if the whole tensor has a `factor`.

    A byte of `packed` has two codes.
    """
    shape = [*packed.shape[:-1], 2 * packed.shape[-1]]
    packed, scales = (part.view(torch.uint8).flatten(0, -2) for part in (packed, scales))
    # NVFP4's groups are half a record, so a row may end within one.
    short = -shape[-1] % GROUP

    def read(rows: Tensor) -> Codes:
        codes = pad(unpack_bits(take(packed, rows), 4), (0, short))
        return Codes(codes, bytes=pad(take(scales, rows), (0, short // 16)))

    if factor is None:
        return Blocked("mxfp4", shape[-1], read), shape
    return Blocked("nvfp4", shape[-1], read, factor.float().view(1).expand(shape[-1])), shape
