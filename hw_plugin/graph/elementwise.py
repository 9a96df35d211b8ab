"""Lowers torch's element-wise operators, for any types and strides, to one general kernel.

A rule returns NotImplemented for arguments that it does not take. Those that are built from other
operators call torch, and so come back here.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from hw_plugin.native.described import Function
from hw_plugin.native.library import call

Operand = Tensor | float


def compute_into(out: Tensor, function: Function, *operands: Operand) -> Tensor:
    """Computes `function` of the operands into `out`, broadcasting them to its shape."""

    def as_rows(x: Operand) -> Operand:
        # Without its dimensions of 1, a column of numbers is one long row.
        return torch.atleast_1d(x.expand(out.shape).squeeze()) if isinstance(x, Tensor) else x

    missing = [None] * (3 - len(operands))
    call("elementwise", as_rows(out), function, *map(as_rows, operands), *missing)
    return out


def _compute(function: Function, dtype: torch.dtype, *operands: Operand) -> Tensor:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = torch.broadcast_tensors(*tensors)[0].shape
    # With an operand's order of dimensions, as torch does, so that a later view is still possible.
    like = next((x for x in tensors if x.shape == shape), None)
    out = torch.empty(shape, dtype=dtype) if like is None else torch.empty_like(like, dtype=dtype)
    return compute_into(out, function, *operands)


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _binary(function: Function, a: Operand, b: Operand, alpha: float = 1) -> Tensor:
    return _compute(function, torch.result_type(a, b), a, b if alpha == 1 else b * alpha)


def _to_floats(function: Function, x: Tensor) -> Tensor:
    return _compute(function, _floating(x.dtype), x)


def _test(function: Function, a: Operand, b: Operand) -> Tensor:
    return _compute(function, torch.bool, a, b)


def _invert(x: Tensor) -> Tensor:
    is_bool = x.dtype == torch.bool
    return _test(Function.EQUAL, x, 0) if is_bool else _binary(Function.SUBTRACT, -1, x)


def _shift(function: Function, x: Tensor, bits: Operand) -> Any:
    fits = isinstance(bits, int) and 0 <= bits < 63 and not x.is_floating_point()
    return _compute(function, x.dtype, x, 2**bits) if fits else NotImplemented


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Any:
    if rounding_mode:
        return _binary(Function.FLOOR_DIVIDE, a, b) if rounding_mode == "floor" else NotImplemented
    return _compute(Function.DIVIDE, _floating(torch.result_type(a, b)), a, b)


def _power(x: Operand, exponent: Operand) -> Any:
    dtype = torch.result_type(x, exponent)
    if not isinstance(exponent, Tensor) and exponent == 2:
        return _compute(Function.MULTIPLY, dtype, x, x)
    if not isinstance(exponent, Tensor) and exponent == 3 and isinstance(x, Tensor):
        return _compute(Function.MULTIPLY, dtype, x * x, x)
    return _binary(Function.POWER, x, exponent) if dtype.is_floating_point else NotImplemented


def _rsqrt(x: Tensor) -> Tensor:
    root = _compute(Function.SQRT, torch.float32, x)
    return _compute(Function.DIVIDE, _floating(x.dtype), 1, root)


def _clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else _binary(Function.MAXIMUM, x, min)
    return x if max is None else _binary(Function.MINIMUM, x, max)


def _where(condition: Tensor, *choices: Operand) -> Any:
    if not choices:  # This form lists the true places, so its shape depends on the data.
        return NotImplemented
    a, b = choices
    return _compute(Function.WHERE, torch.result_type(a, b), condition, a, b)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    return _to_floats(Function.SOFTPLUS, x) if (beta, threshold) == (1, 20) else NotImplemented


def _of_dense_floats(operator: Callable[..., Tensor]) -> Callable[..., Any]:
    """Returns a rule that copies its input to dense floats, as the activation kernel needs."""

    def rule(x: Tensor, **options: object) -> Tensor:
        dense = compute_into(torch.empty(x.shape, dtype=_floating(x.dtype)), Function.IDENTITY, x)
        return operator(dense.view(1, -1), **options).view(x.shape)

    return rule


def _copy(x: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    order = options.get("memory_format") or torch.preserve_format
    return compute_into(torch.empty_like(x, dtype=dtype, memory_format=order), Function.IDENTITY, x)


def _assign(out: Tensor, x: Operand, non_blocking: bool = False) -> Tensor:
    return compute_into(out, Function.IDENTITY, x)


def _in_place(rule: Callable[..., Any]) -> Callable[..., Any]:
    def assigning(x: Tensor, *args: object, **kwargs: object) -> Any:
        result = rule(x, *args, **kwargs)
        return result if result is NotImplemented else _assign(x, result)

    return assigning


def _small_product(a: Tensor, b: Tensor) -> Any:
    """Lowers a batched product of depth 8 or less, such as positions by rotary frequencies."""
    if not 1 <= a.shape[-1] <= 8:
        return NotImplemented
    pairs = zip(a.split(1, -1), b.split(1, -2), strict=True)
    terms = (_compute(Function.MULTIPLY, torch.float32, *pair) for pair in pairs)
    return reduce(torch.add, terms).to(a.dtype)


_ARITHMETIC = {
    "add": Function.ADD,
    "sub": Function.SUBTRACT,
    "mul": Function.MULTIPLY,
    "maximum": Function.MAXIMUM,
    "clamp_min": Function.MAXIMUM,
    "minimum": Function.MINIMUM,
    "clamp_max": Function.MINIMUM,
    "remainder": Function.REMAINDER,
    "floor_divide": Function.FLOOR_DIVIDE,
}
_TESTS = {
    "eq": Function.EQUAL,
    "ne": Function.NOT_EQUAL,
    "lt": Function.LESS,
    "le": Function.LESS_EQUAL,
    "logical_and": Function.BOTH,
    "logical_or": Function.EITHER,
}
_FUNCTIONAL: dict[str, Callable[..., Any]] = {
    **{name: partial(_binary, function) for name, function in _ARITHMETIC.items()},
    **{name: partial(_test, function) for name, function in _TESTS.items()},
    **{
        name: partial(_to_floats, Function[name.upper()])
        for name in ("exp", "expm1", "log", "log1p", "sqrt", "erf")
    },
    **{
        name: _of_dense_floats(getattr(torch.ops.aten, name))
        for name in ("sigmoid", "tanh", "silu", "gelu", "cos", "sin")
    },
    "gt": lambda a, b: _test(Function.LESS, b, a),
    "ge": lambda a, b: _test(Function.LESS_EQUAL, b, a),
    "logical_not": lambda x: _test(Function.EQUAL, x, 0),
    "bitwise_and": partial(_binary, Function.BIT_AND),
    "bitwise_or": partial(_binary, Function.BIT_OR),
    "bitwise_not": _invert,
    "abs": lambda x: _compute(Function.ABS, x.dtype, x),
    "neg": lambda x: _binary(Function.MULTIPLY, x, -1),
    "relu": lambda x: _binary(Function.MAXIMUM, x, 0),
    "floor": lambda x: _to_floats(Function.FLOOR, x) if x.is_floating_point() else x.clone(),
    "div": _divide,
    "reciprocal": lambda x: _divide(1, x),
    "pow": _power,
    "rsqrt": _rsqrt,
    "clamp": _clamp,
    "masked_fill": lambda x, mask, value: _compute(Function.WHERE, x.dtype, mask, value, x),
}
# By the operator's name, for all of its overloads.
RULES: dict[str, Callable[..., Any]] = {
    **_FUNCTIONAL,
    **{f"{name}_": _in_place(rule) for name, rule in _FUNCTIONAL.items()},
    "rsub": lambda a, b, alpha=1: _binary(Function.SUBTRACT, b, a, alpha),
    "__lshift__": partial(_shift, Function.MULTIPLY),
    "__rshift__": partial(_shift, Function.FLOOR_DIVIDE),
    "where": _where,
    "softplus": _softplus,
    "bmm": _small_product,
    "clone": _copy,
    "_to_copy": _copy,
    "copy_": _assign,
    "fill_": _assign,
    "zero_": lambda x: _assign(x, 0),
}
