"""Lowers torch's operators that work along a dimension. The kernels work along the last."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hw_plugin.native.described import Reduction
from hw_plugin.native.library import call

Dims = int | Sequence[int] | None


def _listed(x: Tensor, dim: Dims) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    return sorted(d % x.dim() for d in dims)


def _reduce(
    reduction: Reduction,
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dims = _listed(x, dim)
    rows = x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    out = x.new_empty((*rows.shape[:-1], 1), dtype=dtype)
    call("reduce", out, rows, reduction)
    kept = [1 if d in dims else size for d, size in enumerate(x.shape)]
    return out.view(kept if keepdim else rows.shape[:-1])


def _sum(
    x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    x = x.to(dtype) if dtype and not dtype.is_floating_point else x
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return _reduce(Reduction.SUM, x, dim, keepdim, dtype)


def _count(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[d] for d in _listed(x, dim))


def _mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return (_sum(x, dim, keepdim, torch.float32) / _count(x, dim)).to(dtype or x.dtype)


def _variance(
    root: bool, x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    centred = x - _mean(x, dim, True, torch.float32)
    degrees = _count(x, dim) - (1 if correction is None else correction)
    variance = _sum(centred * centred, dim, keepdim) / degrees
    return (variance.sqrt() if root else variance).to(x.dtype)


def _norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    if ord != 2:
        return NotImplemented
    return _sum(x.float().square(), dim, keepdim).sqrt().to(dtype or x.dtype)


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    powers = (x.float() - _reduce(Reduction.MAX, x, dim, True)).exp()
    return (powers / _sum(powers, dim, True)).to(torch.float32 if half_to_float else x.dtype)


def _top_indices(x: Tensor, k: int, dim: int, largest: bool) -> Tensor:
    rows = (x if largest else -x).movedim(dim, -1).contiguous()
    indices = x.new_empty((*rows.shape[:-1], k), dtype=torch.int64)
    call("top_indices", indices, rows)
    return indices.movedim(-1, dim)


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    indices = _top_indices(x, k, dim, largest)
    return x.gather(dim, indices), indices


def _extreme(largest: bool, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    found = _topk(x, 1, dim, largest)
    return found if keepdim or found is NotImplemented else tuple(y.squeeze(dim) for y in found)


def _place_of_extreme(
    largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    found = NotImplemented if dim is None else _extreme(largest, x, dim, keepdim)
    return found if found is NotImplemented else found[1]


def _fits(x: Tensor, dim: int, index: Tensor) -> bool:
    others = zip(x.movedim(dim, -1).shape[:-1], index.movedim(dim, -1).shape[:-1], strict=True)
    return index.dtype == torch.int64 and all(a == b for a, b in others)


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    if not _fits(x, dim, index):
        return NotImplemented
    out = x.new_empty(index.shape)
    call("gather", *(y.movedim(dim, -1) for y in (out, x, index)), False)
    return out


def _scatter(in_place: bool, x: Tensor, dim: int, index: Tensor, source: Any, **reduce: str) -> Any:
    is_tensor = isinstance(source, Tensor)
    if reduce or not _fits(x, dim, index) or (is_tensor and source.shape != index.shape):
        return NotImplemented
    out = x if in_place else x.clone()
    source = source if is_tensor else x.new_empty(index.shape).fill_(source)
    call("gather", *(y.movedim(dim, -1) for y in (source, out, index)), True)
    return out


# By the operator's name, or by that of one overload.
RULES: dict[str, Callable[..., Any]] = {
    "sum": _sum,
    "mean": _mean,
    "amax": partial(_reduce, Reduction.MAX),
    "amin": partial(_reduce, Reduction.MIN),
    "max.default": partial(_reduce, Reduction.MAX),
    "min.default": partial(_reduce, Reduction.MIN),
    "max.dim": partial(_extreme, True),
    "min.dim": partial(_extreme, False),
    "argmax": partial(_place_of_extreme, True),
    "argmin": partial(_place_of_extreme, False),
    "var.correction": partial(_variance, False),
    "std.correction": partial(_variance, True),
    "linalg_vector_norm": _norm,
    "_softmax": _softmax,
    "topk": _topk,
    "gather": _gather,
    "scatter": partial(_scatter, False),
    "scatter_": partial(_scatter, True),
}
