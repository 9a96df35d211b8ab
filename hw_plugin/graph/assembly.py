"""Lowers torch's operators that make a tensor, or put one together from parts of others."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from hw_plugin.native.library import MAX_DIMS, call


def _full(size: Sequence[int], value: float, dtype: torch.dtype | None = None, **_: object) -> Any:
    return torch.empty(size, dtype=dtype or torch.result_type(value, value)).fill_(value)


def _full_like(x: Tensor, value: float, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    return torch.empty_like(x, dtype=dtype).fill_(value)


def _new_full(
    x: Tensor, size: Sequence[int], value: float, dtype: torch.dtype | None = None, **_: object
) -> Tensor:
    return x.new_empty(size, dtype=dtype).fill_(value)


def _arange(*bounds: Any, dtype: torch.dtype | None = None, **_: object) -> Any:
    if not all(isinstance(bound, int) for bound in bounds):
        return NotImplemented
    numbers = range(*bounds)
    out = torch.empty(len(numbers), dtype=torch.int64)
    call("arange", out, numbers.start, numbers.step)
    return out.to(dtype or out.dtype)


def _one_hot(ids: Tensor, num_classes: int = -1) -> Any:
    if num_classes < 0:  # It would be taken from the data.
        return NotImplemented
    return (ids.unsqueeze(-1) == torch.arange(num_classes)).long()


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [part for part in parts if part.shape != (0,)] or parts
    shape, sizes = list(parts[0].shape), [part.shape[dim] for part in parts]
    shape[dim] = sum(sizes)
    out = torch.empty(shape, dtype=reduce(torch.promote_types, (part.dtype for part in parts)))
    for target, part in zip(out.split(sizes, dim), parts, strict=True):
        target.copy_(part)
    return out


def _stack(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    dim %= parts[0].dim() + 1
    shape = *parts[0].shape[:dim], len(parts), *parts[0].shape[dim:]
    out = torch.empty(shape, dtype=reduce(torch.promote_types, (part.dtype for part in parts)))
    for target, part in zip(out.unbind(dim), parts, strict=True):
        target.copy_(part)
    return out


def _repeat(x: Tensor, repeats: Sequence[int]) -> Any:
    if len(repeats) > MAX_DIMS:
        return NotImplemented
    out = x[(None,) * (len(repeats) - x.dim())]
    for dim, count in enumerate(repeats):
        if count != 1:
            sizes = *out.shape[:dim], count, *out.shape[dim:]
            out = out.unsqueeze(dim).expand(sizes).flatten(dim, dim + 1)
    return out.clone(memory_format=torch.contiguous_format)


def _pad(x: Tensor, pad: Sequence[int], value: float = 0) -> Any:
    if min(pad, default=0) < 0:
        return NotImplemented
    before, after = ([*[0] * (x.dim() - len(pad) // 2), *pad[side::2][::-1]] for side in (0, 1))
    out = x.new_full([sum(sizes) for sizes in zip(before, x.shape, after, strict=True)], value)
    out[tuple(slice(a, a + n) for a, n in zip(before, x.shape, strict=True))].copy_(x)
    return out


def _index_select(x: Tensor, dim: int, ids: Tensor) -> Any:
    if not (x.numel() and x.dim()):
        return NotImplemented
    dim %= x.dim()
    rows = x.movedim(dim, 0)
    table = rows.reshape(len(rows), -1)
    out = x.new_empty((ids.numel(), table.shape[1]))
    call("gather_rows", out, table if table.stride(1) == 1 else table.contiguous(), ids.reshape(-1))
    return out.view(ids.numel(), *rows.shape[1:]).movedim(0, dim).contiguous()


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Lowers indexing by one integer tensor. A negative index counts from the end."""
    *skipped, ids = indices
    if ids is None or ids.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if any(index is not None for index in skipped):
        return NotImplemented
    dim = len(skipped)
    out = _index_select(x, dim, torch.where(ids < 0, ids + x.shape[dim], ids))
    return (
        out if out is NotImplemented else out.view(*x.shape[:dim], *ids.shape, *x.shape[dim + 1 :])
    )


# By the operator's name, for all of its overloads.
RULES: dict[str, Callable[..., Any]] = {
    "full": _full,
    "zeros": partial(_full, value=0.0),
    "ones": partial(_full, value=1.0),
    "scalar_tensor": lambda value, dtype=None, **_: _full((), value, dtype or torch.float32),
    "full_like": _full_like,
    "zeros_like": partial(_full_like, value=0),
    "ones_like": partial(_full_like, value=1),
    "new_full": _new_full,
    "new_zeros": partial(_new_full, value=0),
    "new_ones": partial(_new_full, value=1),
    "arange": _arange,
    "one_hot": _one_hot,
    "cat": _cat,
    "stack": _stack,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "index_select": _index_select,
    "index": _index,
}
