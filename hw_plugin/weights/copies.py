"""Notes what a model copies into its matrices, without making the copies.

The parameters' own memory is never touched, so Linux never gives them any. A matrix is packed as
soon as all of its rows have come. If the model does anything else with it, it is filled with floats
after all, and from then on is an ordinary parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hw_plugin.formats.lazy import LazyWeight
from hw_plugin.formats.sources import Floats, Source, chunks
from hw_plugin.layers import unfilled

if TYPE_CHECKING:
    from torch._ops import OpOverload

    from hw_plugin.layers.linear import PackedWeight

aten = torch.ops.aten


class Piece(NamedTuple):
    """Some columns of one of the checkpoint's matrices."""

    source: Source
    columns: Tensor


class Target:
    """A layer's weight, or a stack of experts' weights, and where each of its rows comes from."""

    def __init__(self, name: str, layer: nn.Module, parameter: nn.Parameter) -> None:
        self.name, self.layer, self.parameter = name, layer, parameter
        self.inputs = parameter.shape[-1]
        self.bits: int | None = None  # What to round its rows to, if they come as floats.
        self.is_paired = False  # Whether 8-bit rows then get one scale for each two groups.
        self.packed: PackedWeight | None = None
        self.is_plain = False  # Its values are in the parameter.
        self.was_quantized = False  # Some of those came from codes.
        self.forget_pieces()

    def forget_pieces(self) -> None:
        # The first piece stands for zeros.
        self.pieces: list[Piece | None] = [None]
        rows = 0 if self.packed is not None else self.parameter.numel() // self.inputs
        self.piece_of_row = torch.full((rows,), -1, dtype=torch.int32)
        self.source_row = torch.zeros(rows, dtype=torch.int64)
        self.missing_rows = rows

    def rows_of(self, view: Tensor) -> Tensor | None:
        """Returns the rows that a view of the parameter covers, or None if it has part rows."""
        *strides, last = view.stride() or (0,)
        if last != 1 or view.shape[-1] != self.inputs or view.dtype != self.parameter.dtype:
            return None
        steps = [int(view.storage_offset()), *strides]
        if any(step % self.inputs for step in steps):
            return None
        first, *steps = (step // self.inputs for step in steps)
        rows = torch.tensor([first])
        for size, step in zip(view.shape, steps, strict=False):
            rows = (rows[:, None] + torch.arange(size) * step).flatten()
        return rows

    def note(self, rows: Tensor, weight: LazyWeight | None) -> None:
        """Records that these rows of the parameter are `weight`, or zeros if that is None."""
        self.missing_rows -= int((self.piece_of_row[rows] < 0).sum())
        self.piece_of_row[rows] = 0
        for source, mask, source_rows in weight.by_source() if weight is not None else ():
            assert weight is not None
            self.piece_of_row[rows[mask]] = len(self.pieces)
            self.source_row[rows[mask]] = source_rows
            self.pieces.append(Piece(source, weight.columns))
            self.was_quantized |= not isinstance(source, Floats)

    def make_plain(self) -> None:
        """Makes the copies that were put off, so that the parameter really holds its values."""
        flat = self.parameter.data.view(-1, self.inputs)
        if self.packed is not None:
            self.parameter.data.copy_(self.packed.unpack())
        else:
            unfilled.mark_rows(flat, self.piece_of_row < 0)
        for number, piece in enumerate(self.pieces):
            for rows in chunks((self.piece_of_row == number).nonzero()[:, 0], self.inputs):
                if piece and len(rows):
                    values = piece.source.floats(self.source_row[rows], piece.columns)
                    flat[rows] = values.to(flat.dtype)
                else:
                    flat[rows] = 0
        self.packed, self.is_plain = None, True
        self.forget_pieces()


def _key(tensor: object) -> int | None:
    is_plain = isinstance(tensor, Tensor) and not isinstance(tensor, LazyWeight)
    return tensor.untyped_storage().data_ptr() if is_plain else None  # type: ignore[attr-defined]


def _as_rows(values: Tensor, shape: torch.Size) -> LazyWeight | None:
    if isinstance(values, LazyWeight):
        lazy = values.along_last() if values.shape == shape else None
        if lazy is not None or not all(isinstance(source, Floats) for source in values.sources):
            return lazy
        values = values.floats()
    if values.shape != shape or not values.is_floating_point() or values.itemsize == 1:
        return None
    return LazyWeight.of(Floats(values), shape, values.dtype)


class CopyRecorder(TorchDispatchMode):
    def __init__(self, targets: Iterable[Target], complete: Callable[[Target], None]) -> None:
        """`complete` is called on each target once all of its rows are known."""
        super().__init__()
        self._targets = {_key(target.parameter): target for target in targets}
        self._complete = complete

    def _record(self, func: OpOverload, target: Target, args: Sequence[Any]) -> bool:
        """Records a copy or a fill if it can. Returns True if the operator then need not run."""
        if not args[0].numel():
            return True
        if target.packed is not None or (rows := target.rows_of(args[0])) is None:
            return False
        weight = None
        if func is aten.copy_.default:
            if (
                _key(args[1]) in self._targets
                or (weight := _as_rows(args[1], args[0].shape)) is None
            ):
                return False
        elif any(args[1:]):
            return False
        target.note(rows, weight)
        if not target.missing_rows:
            self._complete(target)
        return True

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (aten.copy_.default, aten.fill_.Scalar, aten.zero_.default):
            target = self._targets.get(_key(args[0]))
            if target and not target.is_plain and self._record(func, target, args):
                return args[0]
            if target and func is aten.copy_.default and isinstance(args[1], LazyWeight):
                target.was_quantized |= not all(isinstance(s, Floats) for s in args[1].sources)
        for argument in () if func.is_view else tree_leaves((args, kwargs)):
            if (target := self._targets.get(_key(argument))) and not target.is_plain:
                target.make_plain()
        return func(*args, **(kwargs or {}))
