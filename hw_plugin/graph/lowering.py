"""The plain torch operators that run on our kernels, in a graph and in an eager pass.

The rules here serve dense rows of floats, where most of the time goes. What they decline is left to
the general rules of elementwise.py, reductions.py and assembly.py. Each rule returns NotImplemented
for arguments that it does not take.
"""

from collections.abc import Callable, Container, Sequence
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from hw_plugin.graph import assembly, elementwise, reductions
from hw_plugin.graph.leaves import leaves
from hw_plugin.native import ops
from hw_plugin.native.described import Activation, Arithmetic
from hw_plugin.native.library import FLOAT_TYPES, MAX_DIMS, TYPE_CODES, call

aten = torch.ops.aten


def has_storage(value: object) -> bool:
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def all_plain(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether kernels can read every tensor among a call's arguments."""
    return all(has_storage(a) for a in leaves((args, kwargs)) if isinstance(a, Tensor))


def _rows(x: Any, types: Container[torch.dtype] = FLOAT_TYPES) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in types
        and 1 <= x.dim() <= MAX_DIMS
        and x.stride(-1) == 1
    )


def _like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Allocates a result in x's memory order, as torch does, so that transposing back is free."""
    out = torch.empty_like(x, dtype=dtype)
    return out if out.stride(-1) == 1 else x.new_empty(x.shape, dtype=dtype)


def _arithmetic(operation: Arithmetic, in_place: bool, a: Any, b: Any, alpha: float = 1) -> Any:
    scalar = isinstance(b, int | float)
    operands = [a] if scalar else [a, b]
    if alpha != 1 or not all(isinstance(x, Tensor) and x.dtype in FLOAT_TYPES for x in operands):
        return NotImplemented
    operands = [*torch.broadcast_tensors(*operands)]
    if not all(1 <= x.dim() <= MAX_DIMS and x.stride(-1) <= 1 for x in operands):
        return NotImplemented
    out = a if in_place else _like(operands[0], torch.result_type(a, b))
    call("arithmetic", out, *operands, *((None, float(b)) if scalar else (0.0,)), operation)
    return out


def _can_copy(dtype: torch.dtype, x: Tensor) -> bool:
    floats = dtype in FLOAT_TYPES and x.dtype in FLOAT_TYPES
    cast = (x.dtype, dtype) in ((torch.int32, torch.int64), (torch.int64, torch.float32))
    return _rows(x, TYPE_CODES) and (floats or cast or dtype == x.dtype)


def _copy_into(out: Tensor, x: Tensor, non_blocking: bool = False) -> Any:
    if not (_rows(out, TYPE_CODES) and _can_copy(out.dtype, x) and out.shape == x.shape):
        return NotImplemented
    call("copy", out, x)
    return out


def _copy(x: Tensor, dtype: torch.dtype | None = None, **placement: object) -> Any:
    source = torch.atleast_1d(x)
    if not _can_copy(dtype or x.dtype, source):
        return NotImplemented
    return _copy_into(x.new_empty(source.shape, dtype=dtype), source).view(x.shape)


def _cat(parts: Sequence[Tensor], dim: int = 0) -> Any:
    first = parts[0]
    alike = all(_rows(part, (first.dtype,)) and part.dim() == first.dim() for part in parts)
    if not (alike and first.dtype in TYPE_CODES):
        return NotImplemented
    shape, sizes = list(first.shape), [part.shape[dim] for part in parts]
    shape[dim] = sum(sizes)
    out = first.new_empty(shape)
    for target, part in zip(out.split(sizes, dim), parts, strict=True):
        call("copy", target, part)
    return out


def _activation(function: Activation, x: Tensor) -> Any:
    return ops.activation(x, function) if _rows(x) else NotImplemented


def _gelu(x: Tensor, approximate: str = "none") -> Any:
    return _activation(Activation.GELU_TANH if approximate == "tanh" else Activation.GELU, x)


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: object,
) -> Any:
    return ops.layer_norm(x, weight, bias, eps) if _rows(x) and len(shape) == 1 else NotImplemented


def _embedding(table: Tensor, ids: Tensor, *training_options: object) -> Any:
    if not _rows(table):
        return NotImplemented
    out = table.new_empty((ids.numel(), table.shape[1]))
    call("gather_rows", out, table, ids.reshape(-1))
    return out.view(*ids.shape, table.shape[1])


def _index(table: Tensor, indices: Sequence[Any]) -> Any:
    """Lowers the indexing of a 2-D parameter by integers, as an embedding lookup."""
    ids = indices[0] if len(indices) == 1 else None
    is_table = isinstance(table, torch.nn.Parameter) and table.dim() == 2
    by_number = ids is not None and ids.dtype in (torch.int32, torch.int64)
    return _embedding(table, ids) if is_table and ids is not None and by_number else NotImplemented


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Multiplies by a weight that is in no layer of vLLM's, and so is packed on each call.

    torch's own product sums in an order that depends on the number of rows.
    """
    fits = weight.dim() == 2 and weight.numel() and (bias is None or bias.shape == weight.shape[:1])
    if not (fits and x.dtype == weight.dtype and x.dtype in FLOAT_TYPES):
        return NotImplemented
    return ops.linear(x, ops.pack(weight), len(weight), bias)


def _addmm(bias: Tensor, x: Tensor, matrix: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    return linear(x, matrix.T, bias) if beta == alpha == 1 else NotImplemented


_RULES: dict[Any, Callable[..., Any]] = {
    aten.copy_.default: _copy_into,
    aten._to_copy.default: _copy,
    aten.clone.default: _copy,
    aten.cat.default: _cat,
    aten.gelu.default: _gelu,
    aten.silu.default: partial(_activation, Activation.SILU),
    aten.relu.default: partial(_activation, Activation.RELU),
    aten.tanh.default: partial(_activation, Activation.TANH),
    aten.sigmoid.default: partial(_activation, Activation.SIGMOID),
    aten.cos.default: partial(_activation, Activation.COS),
    aten.sin.default: partial(_activation, Activation.SIN),
    aten.neg.default: lambda x: _arithmetic(Arithmetic.MULTIPLY, False, x, -1),
    aten.layer_norm.default: _layer_norm,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten.linear.default: linear,
    aten.mm.default: lambda x, matrix: linear(x, matrix.T),
    aten.addmm.default: _addmm,
    **{
        getattr(aten, name + suffix).Tensor: partial(_arithmetic, operation, bool(suffix))
        for name, operation in zip(("add", "sub", "mul", "div"), Arithmetic, strict=True)
        for suffix in ("", "_")
    },
}


def lower(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    rule = _RULES.get(operator)
    return rule(*args, **kwargs) if rule and all_plain(args, kwargs) else NotImplemented


@cache
def _is_composite(operator: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return operator.has_kernel_for_dispatch_key(key)


_GENERAL = elementwise.RULES | reductions.RULES | assembly.RULES


@cache
def _general_rule(operator: OpOverload) -> Callable[..., Any] | None:
    if operator.namespace != "aten" or any(a.is_out for a in operator._schema.arguments):
        return None
    return _GENERAL.get(operator.__name__) or _GENERAL.get(operator.overloadpacket.__name__)


def _lower_generally(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    rule = _general_rule(operator)
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not rule or kwargs.get("dtype") not in (None, *TYPE_CODES):
        return NotImplemented
    if not all(x.dtype in TYPE_CODES and x.is_cpu for x in tensors):
        return NotImplemented
    # The element-wise kernel leaves out dimensions of 1.
    if operator.overloadpacket.__name__ in elementwise.RULES:
        by_dimension = zip_longest(*(x.shape[::-1] for x in tensors), fillvalue=1)
        fits = sum(max(sizes) > 1 for sizes in by_dimension) <= MAX_DIMS
    elif operator.overloadpacket.__name__ in assembly.RULES:
        fits = True  # These copy through the element-wise rules.
    else:
        fits = all(1 <= x.dim() <= MAX_DIMS and x.numel() for x in tensors)
    return rule(*args, **kwargs) if fits else NotImplemented


def lower_or_decompose(
    mode: TorchDispatchMode, operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Lowers or decomposes an operator, or returns NotImplemented. `mode` sees its parts."""
    known = operator in _RULES or _general_rule(operator) or _is_composite(operator)
    if not known or not all_plain(args, kwargs):
        return NotImplemented
    with mode:
        result = lower(operator, args, kwargs)
        if result is NotImplemented:
            result = _lower_generally(operator, args, kwargs)
        return operator.decompose(*args, **kwargs) if result is NotImplemented else result
