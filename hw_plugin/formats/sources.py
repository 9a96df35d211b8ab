"""A checkpoint's matrices as they are stored, from which any rows and columns can be packed."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hw_plugin.native import formats, ops, quantized
from hw_plugin.native.formats import Format, Packed
from hw_plugin.native.quantized import Codes

# Rows are read this many weights at a time, which bounds the memory that loading takes.
_CHUNK_WEIGHTS = 1 << 22


def chunks(rows: Tensor, inputs: int) -> Iterator[Tensor]:
    yield from rows.split(max(1, _CHUNK_WEIGHTS // inputs))


def is_range(index: Tensor, first: int = 0) -> bool:
    return torch.equal(index, torch.arange(first, first + len(index), dtype=index.dtype))


def take(values: Tensor, index: Tensor, dim: int = 0) -> Tensor:
    """Works like index_select, but returns a view if the indices are consecutive."""
    if is_range(index, first := int(index[0])):
        return values.narrow(dim, first, len(index))
    return values.index_select(dim, index)


def order_or_none(order: Tensor, columns: int) -> Tensor | None:
    """Returns `order` for a Packed, or None if it only pads the end."""
    return None if is_range(order[:columns]) else order.int()


class Selection(NamedTuple):
    """Some columns of a quantized Source, in the form that the kernels take them."""

    format: Format
    read: Callable[[Tensor], Codes]  # Of the rows with these numbers.
    order: Tensor | None = None  # These two are Packed's.
    input_scales: Tensor | None = None


class Source(ABC):
    """A stored matrix of `inputs` columns. A stack's rows are numbered across its matrices."""

    inputs: int

    @abstractmethod
    def floats(self, rows: Tensor, columns: Tensor) -> Tensor: ...


class Floats(Source):
    def __init__(self, weights: Tensor, name: str | None = None, transposed: bool = False) -> None:
        """`name` is the tensor's name in the checkpoint, or None if the model computed it."""
        self.weights = weights if weights.dim() == 3 else weights.reshape(1, -1, weights.shape[-1])
        self.name, self.is_transposed, self.shape = name, transposed, weights.shape
        _, self.outputs, self.inputs = self.weights.shape

    @functools.cached_property
    def transposed(self) -> Floats:
        return Floats(self.weights.view(self.shape).mT, self.name, not self.is_transposed)

    def floats(self, rows: Tensor, columns: Tensor) -> Tensor:
        matrices, within = rows // self.outputs, rows % self.outputs
        if (matrices == matrices[0]).all():
            return take(take(self.weights[matrices[0].item()], within), columns, 1)  # type: ignore[index]
        return take(self.weights[matrices, within], columns, 1)


class Quantized(Source):
    @abstractmethod
    def select(self, columns: Tensor) -> Selection: ...

    def floats(self, rows: Tensor, columns: Tensor) -> Tensor:
        chosen, out = (
            self.select(columns),
            torch.empty(len(rows), len(columns), dtype=torch.float32),
        )
        for places in chunks(torch.arange(len(rows)), self.inputs):
            data = quantized.pack(chosen.format, chosen.read(rows[places])).data
            packed = Packed(data, chosen.format, chosen.order, chosen.input_scales)
            shape = len(places), len(columns)
            out[places] = ops.packed_rows(packed, shape, torch.arange(len(places)), out.dtype)
        return out


class Blocked(Quantized):
    """A matrix stored in blocks that match the format's records, and are only kept whole."""

    def __init__(
        self,
        format: str,
        inputs: int,
        read: Callable[[Tensor], Codes],
        input_scales: Tensor | None = None,
    ) -> None:
        """`read` returns the codes of the given rows, in full and padded to whole records."""
        self._format, self.inputs = formats.named(format), inputs
        self._read, self._input_scales = read, input_scales

    def select(self, columns: Tensor) -> Selection:
        size = self._format.step_inputs
        kept, ranks = (columns // size).unique(return_inverse=True)
        places = torch.full((len(kept) * size,), -1)
        places[ranks * size + columns % size] = torch.arange(len(columns))
        order, scales = order_or_none(places, len(columns)), self._input_scales
        if scales is not None:
            scales = scales[columns] if order is None else scales[columns][places]

        def keep(values: Tensor) -> Tensor:
            return take(values.reshape(len(values), -(-self.inputs // size), -1), kept, 1)

        def read(rows: Tensor) -> Codes:
            codes, *rest = self._read(rows)
            assert codes is not None
            return Codes(keep(codes), *(part if part is None else keep(part) for part in rest))

        return Selection(self._format, read, order, scales)


class Grouped(Quantized):
    """A matrix with a scale per row and group of columns. A group's columns may lie anywhere."""

    def __init__(
        self,
        kind: str,
        codes: Callable[[Tensor], Tensor],
        groups: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
    ) -> None:
        """`kind` is int4, int8 or float8, and `codes` gives whole rows, with a code in each byte.

        `groups` has each column's group. `scales` and `zeros` are [rows, groups]. An integer stands
        for (code - zero) * scale, and with no `zeros`, the zero is the middle code.
        """
        self._kind, self._codes, self._groups = kind, codes, groups
        self._scales, self._zeros, self.inputs = scales, zeros, len(groups)

    def _formats(self) -> tuple[str, ...]:
        symmetric = self._zeros is None
        if self._kind == "int4":
            return "int4" if symmetric else "int4_zero", "int4_zero_128"
        if self._kind == "int8":
            return ("int8", "int8_128") if symmetric else ("int8_zero",)
        return (self._kind,)

    def select(self, columns: Tensor) -> Selection:
        # A record has one scale, so each group's columns come together, and fill whole records.
        sorted_groups, by_group = self._groups[columns].sort(stable=True)
        groups, ranks, counts = sorted_groups.unique(return_inverse=True, return_counts=True)

        def records(format: Format) -> Tensor:
            return -(-counts // format.step_inputs)

        candidates = map(formats.named, self._formats())
        format = min(
            candidates, key=lambda format: int(records(format).sum()) * format.step_elements
        )
        padded = records(format) * format.step_inputs
        padding_before = (padded - counts).cumsum(0) - (padded - counts)
        places = torch.full((int(padded.sum()),), -1)
        places[torch.arange(len(columns)) + padding_before[ranks]] = by_group
        order = order_or_none(places, len(columns))
        stored = columns if order is None else columns[places]
        of_record = groups.repeat_interleave(records(format))

        def read(rows: Tensor) -> Codes:
            codes, scales = take(self._codes(rows), stored, 1), self._scales[rows][:, of_record]
            if format.name == "float8":
                return Codes(codes, scales.float().contiguous().view(torch.float16))
            if "zero" not in format.name:
                return Codes(codes, scales.half())
            zeros = self._zeros
            zeros = torch.full_like(scales, 8) if zeros is None else zeros[rows][:, of_record]
            if format.name.endswith("128"):
                return Codes(codes, torch.stack([scales.half(), zeros.half()], -1))
            return Codes(codes, scales.half(), zeros.byte())

        return Selection(format, read, order)


def unpack_bits(words: Tensor, bits: int) -> Tensor:
    """Unpacks 1, 2, 4 or 8-bit codes along the last dimension to one a byte, lowest bits first."""
    codes, width = words.contiguous().view(torch.uint8), 8
    while (width := width // 2) >= bits:
        pairs = codes.short()
        codes = ((pairs | pairs << 8 - width) & 0x0101 * ((1 << width) - 1)).view(torch.uint8)
    return codes


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """The inverse of unpack_bits."""
    while bits < 8:
        codes, bits = codes[..., 0::2] | codes[..., 1::2] << bits, 2 * bits
    return codes
