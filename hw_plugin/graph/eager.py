"""Runs torch code without a graph, on the kernels that a graph of it would call.

An eager step therefore has the bits of a replayed one, and a row's result does not depend on how
many rows there are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from hw_plugin.graph import lowering

# torch's element-wise loops take two vectors at a time: at most this many 16-bit elements.
_LOOP_WIDTH = 64
_CLOSED_ON_INTEGERS = {
    getattr(torch.ops.aten, name)
    for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "sum", "arange", "zeros")
}


def _has_dimensions(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def run_on_torch(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls an operator that we have no kernel for.

    torch computes the last few elements of a tensor with scalar code, which rounds functions
    differently from its vector code. Padding leaves no element to the scalar code.
    """
    if torch.Tag.pointwise not in operator.tags or operator._schema.is_mutable:
        return operator(*args, **kwargs)
    given = [value for value in args if _has_dimensions(value)]
    if (
        not any(x.is_floating_point() for x in given)
        or len(operator._schema.returns) != 1
        or operator is torch.ops.aten.clone.default
        or (len(given) == 1 and given[0].is_contiguous() and given[0].numel() % _LOOP_WIDTH == 0)
    ):
        return operator(*args, **kwargs)
    like, *_ = operands = torch.broadcast_tensors(*given)
    count = like.numel()
    padded = (torch.cat([x.flatten(), x.new_ones(-count % _LOOP_WIDTH)]) for x in operands)
    flat = operator(*(next(padded) if _has_dimensions(a) else a for a in args), **kwargs)
    return torch.empty_like(like, dtype=flat.dtype).copy_(flat[:count].view(like.shape))


def _is_exact_on_torch(operator: OpOverload, args: Sequence[Any]) -> bool:
    """Tells whether this is integer-only work, which torch does exactly and with less Python."""
    given = args[0] if args and isinstance(args[0], list | tuple) else args
    if any(
        isinstance(x, float) or (isinstance(x, Tensor) and x.is_floating_point()) for x in given
    ):
        return False
    return operator.overloadpacket in _CLOSED_ON_INTEGERS


class Lowered(TorchDispatchMode):
    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if _is_exact_on_torch(func, args):
            return func(*args, **kwargs)
        result = lowering.lower_or_decompose(self, func, args, kwargs)
        return run_on_torch(func, args, kwargs) if result is NotImplemented else result


class LoweredForward(nn.Module):
    """A mixin for a module that never has a graph."""

    def forward(self, *args: object, **kwargs: object) -> object:
        with Lowered():
            return super().forward(*args, **kwargs)
