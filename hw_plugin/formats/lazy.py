"""A tensor that stands for a checkpoint's weight while a model's own code rearranges it.

It holds no values, only indices into Sources, which are matrices as a checkpoint stores them. One
of its dimensions, the axis, runs along their columns, and every position in the other dimensions
names one of their rows. Slicing, transposing and joining change only those indices, by the
functions in _RULES. Any other operator is given the decoded floats, so the result is always right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from hw_plugin.formats.sources import Floats, Source

aten = torch.ops.aten
# A row's id is its source's place in `sources` times this, plus its number in that source.
_ROWS = 1 << 40


class LazyWeight(Tensor):
    sources: tuple[Source, ...]
    row_ids: Tensor  # Has the weight's shape, but for a size of 1 along the axis.
    columns: Tensor
    axis: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls,
        sources: tuple[Source, ...],
        row_ids: Tensor,
        columns: Tensor,
        axis: int,
        dtype: torch.dtype,
    ) -> LazyWeight:
        shape = (*row_ids.shape[:axis], len(columns), *row_ids.shape[axis + 1 :])
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        weight.sources, weight.row_ids, weight.columns, weight.axis = (
            sources,
            row_ids,
            columns,
            axis,
        )
        return weight

    @classmethod
    def of(cls, source: Source, shape: Sequence[int], dtype: torch.dtype) -> LazyWeight:
        rows = torch.arange(math.prod(shape[:-1])).view(*shape[:-1], 1)
        return cls((source,), rows, torch.arange(shape[-1]), len(shape) - 1, dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({tuple(self.shape)}, {self.dtype})"

    def changed(self, **changes: Any) -> LazyWeight:
        names = "sources", "row_ids", "columns", "axis", "dtype"
        return LazyWeight(**{name: getattr(self, name) for name in names} | changes)

    def by_source(self) -> Iterator[tuple[Source, Tensor, Tensor]]:
        """Yields each source, a mask of the flattened rows from it, and their numbers in it."""
        ids = self.row_ids.flatten()
        for number, source in enumerate(self.sources):
            if (mask := ids // _ROWS == number).any():
                yield source, mask, ids[mask] % _ROWS

    def floats(self) -> Tensor:
        out = torch.empty(self.row_ids.numel(), len(self.columns), dtype=self.dtype)
        for source, mask, rows in self.by_source() if out.numel() else ():
            out[mask] = source.floats(rows, self.columns).to(self.dtype)
        shape = *self.row_ids.squeeze(self.axis).shape, len(self.columns)
        return out.view(shape).movedim(-1, self.axis).contiguous()

    def along_last(self) -> LazyWeight | None:
        """Returns the weight with its axis last, or None. Only floats can change their axis."""
        last = self.dim() - 1
        if self.axis == last:
            return self
        if len(self.sources) > 1 or not isinstance(source := self.sources[0], Floats):
            return None
        matrices, within = self.row_ids // source.outputs, self.row_ids % source.outputs
        columns = within.flatten()[: self.shape[-1]]
        if (within != columns).any() or (matrices != matrices[..., :1]).any():
            return None
        rows = matrices[..., :1] * source.inputs + self.columns.view(-1, *[1] * (last - self.axis))
        return LazyWeight((source.transposed,), rows, columns, last, self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func._schema.is_mutable and isinstance(args[0], cls):
            return _change_in_place(func, args, kwargs)
        rule = _RULES.get(func)
        result = rule(func, *args, **kwargs) if rule else func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, cls.floats, (args, kwargs))
        return func(*args, **kwargs)


def _change_in_place(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    plain, kwargs = tree_map_only(LazyWeight, LazyWeight.floats, (args, kwargs))
    values = func(*plain, **kwargs)
    flat = Floats(values.reshape(-1, values.shape[-1]))
    vars(args[0]).update(vars(LazyWeight.of(flat, args[0].shape, values.dtype)))
    return args[0]


# Each rule takes a torch operator and its arguments, and gives the result without decoding
# anything, or else NotImplemented.


def _same(
    func: OpOverload, weight: LazyWeight, dtype: torch.dtype | None = None, **_: object
) -> Any:
    dtype = dtype or weight.dtype
    is_wide_float = dtype.is_floating_point and dtype.itemsize > 1
    return weight.changed(dtype=dtype) if is_wide_float else NotImplemented


def _along(func: OpOverload, weight: LazyWeight, dim: int = 0, *rest: object) -> LazyWeight:
    if dim % weight.dim() == weight.axis:
        return weight.changed(columns=func(weight.columns, 0, *rest))
    return weight.changed(row_ids=func(weight.row_ids, dim, *rest))


def _split(func: OpOverload, weight: LazyWeight, sizes: object, dim: int = 0) -> list[LazyWeight]:
    if dim % weight.dim() == weight.axis:
        return [weight.changed(columns=part) for part in func(weight.columns, sizes)]
    return [weight.changed(row_ids=part) for part in func(weight.row_ids, sizes, dim)]


def _select(func: OpOverload, weight: LazyWeight, dim: int, index: int) -> Any:
    if (dim := dim % weight.dim()) == weight.axis:
        return NotImplemented
    rows = weight.row_ids.select(dim, index)
    return weight.changed(row_ids=rows, axis=weight.axis - (dim < weight.axis))


def _unbind(func: OpOverload, weight: LazyWeight, dim: int = 0) -> list[Tensor]:
    return [weight.select(dim, index) for index in range(weight.shape[dim])]


def _permute(func: OpOverload, weight: LazyWeight, *args: object) -> LazyWeight:
    # A stand-in whose sizes are 1, 2, 3 and so on shows where each dimension goes.
    sizes = func(torch.empty(tuple(range(1, weight.dim() + 1)), device="meta"), *args).shape
    return weight.changed(row_ids=func(weight.row_ids, *args), axis=sizes.index(weight.axis + 1))


def _reshape(func: OpOverload, weight: LazyWeight, *args: object) -> Any:
    shape = func(torch.empty(weight.shape, device="meta"), *args).shape
    before = math.prod(weight.shape[: weight.axis])
    for axis, size in enumerate(shape):
        if size == len(weight.columns) and math.prod(shape[:axis]) == before:
            rows = weight.row_ids.reshape(*shape[:axis], 1, *shape[axis + 1 :])
            return weight.changed(row_ids=rows, axis=axis)
    return NotImplemented


def _cat(func: OpOverload, weights: Sequence[Any], dim: int = 0) -> Any:
    first = weights[0]
    if not all(isinstance(weight, LazyWeight) for weight in weights) or any(
        dim % w.dim() == w.axis or w.axis != first.axis or not w.columns.equal(first.columns)
        for w in weights
    ):
        return NotImplemented
    sources: tuple[Source, ...] = ()
    rows = []
    for weight in weights:
        rows.append(weight.row_ids + len(sources) * _ROWS)
        sources += weight.sources
    return first.changed(sources=sources, row_ids=torch.cat(rows, dim))


def _stack(func: OpOverload, weights: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([weight.unsqueeze(dim) for weight in weights], dim)


_RULES: dict[object, Callable[..., Any]] = {
    **dict.fromkeys(
        (aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default), _same
    ),
    **dict.fromkeys((aten.slice.Tensor, aten.index_select.default), _along),
    **dict.fromkeys((aten.split.Tensor, aten.split_with_sizes.default), _split),
    **dict.fromkeys((aten.t.default, aten.transpose.int, aten.permute.default), _permute),
    **dict.fromkeys(
        (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default), _reshape
    ),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim), _reshape),
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.cat.default: _cat,
    aten.stack.default: _stack,
}
