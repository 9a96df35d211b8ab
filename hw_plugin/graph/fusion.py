"""Replaces runs of small kernels with one, where a model spells an operator out in torch.

A pattern is a sequence of kernel names and a rule. The rule checks that those kernels pass their
results to one another as that operator would, and returns the one kernel that does the same.
"""

from collections.abc import Sequence
from typing import Any

from hw_plugin.graph.trace import Kernel, Trace, View, temporaries
from hw_plugin.native.described import Arithmetic


def _operands(step: Kernel, operation: Arithmetic) -> tuple[View, View, Any]:
    """Returns an arithmetic step's result and operands, the last None if it is not `operation`."""
    out, a, b, scalar, actual = step.arguments
    return out, a, (b or scalar) if actual == operation else None


def _halves(x: View) -> tuple[View, View]:
    half = x.shape[-1] // 2
    first = x._replace(shape=(*x.shape[:-1], half))
    return first, first._replace(offset=x.offset + half)


def _same(a: object, b: View) -> bool:
    """Whether two views are one tensor, ignoring the strides of dimensions of size 1."""
    return (
        isinstance(a, View)
        and a._replace(stride=b.stride) == b
        and all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride, b.stride, strict=True))
    )


def _select(x: View, *dims: int) -> View:
    return x._replace(
        shape=tuple(x.shape[d] for d in dims), stride=tuple(x.stride[d] for d in dims)
    )


def _rotary(steps: Sequence[Kernel]) -> Kernel | None:
    """Fuses x * cos + cat(-x2, x1) * sin, on [1, heads, tokens, size], or returns None."""
    straight, x, cos = _operands(steps[0], Arithmetic.MULTIPLY)
    negated, second, factor = _operands(steps[1], Arithmetic.MULTIPLY)
    crossed, swapped, sin = _operands(steps[4], Arithmetic.MULTIPLY)
    out, left, right = _operands(steps[5], Arithmetic.ADD)
    if not (isinstance(cos, View) and isinstance(sin, View) and len(x.shape) == 4 and factor == -1):
        return None
    (x1, x2), (low, high) = _halves(x), _halves(swapped)
    found = second, *steps[2].arguments, *steps[3].arguments, left, right
    expected = x2, low, negated, high, x1, straight, crossed
    batch, heads, _, size = x.shape
    if not (
        all(map(_same, found, expected))
        and (batch, size % 2, out.dtype, out.shape) == (1, 0, x.dtype, x.shape)
        and all(v.stride[3] == 1 for v in (x, cos, sin))
        and (heads == 1 or cos.stride[1] == sin.stride[1] == 0)
        and len({*temporaries((straight, negated, swapped, crossed))} - {*temporaries(x)}) == 4
    ):
        return None
    by_token = _select(out, 2, 1, 3), _select(x, 2, 1, 3), _select(cos, 2, 3), _select(sin, 2, 3)
    return Kernel("rotate_halves", by_token)


def _add_norm(steps: Sequence[Kernel]) -> Kernel | None:
    """Fuses a residual sum with the norm that follows it, or returns None."""
    total, a, b = _operands(steps[0], Arithmetic.ADD)
    out, has_residual, x, _, *rest = steps[1].arguments
    if has_residual or not (isinstance(b, View) and _same(x, total)):
        return None
    return Kernel("norm", (out, total, a, b, *rest)) if a.stride[-1] == b.stride[-1] == 1 else None


_PATTERNS = (
    (("arithmetic", "arithmetic", "copy", "copy", "arithmetic", "arithmetic"), _rotary),
    (("arithmetic", "norm"), _add_norm),
)


def fuse(trace: Trace) -> Trace:
    old: Sequence[Any] = trace.steps
    uses = [set(temporaries(step)) for step in (*old, trace.results)]
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    names = tuple(step.name if isinstance(step, Kernel) else None for step in old)
    steps, start = [], 0
    while start < len(old):
        step, end = old[start], start + 1
        for pattern, rule in _PATTERNS:
            stop = start + len(pattern)
            if names[start:stop] == pattern and (fused := rule(old[start:stop])):
                # What the fused kernel no longer writes, nothing later may read.
                dropped = set().union(*uses[start:stop]) - set(temporaries(fused))
                if all(last_use[buffer] < stop for buffer in dropped):
                    step, end = fused, stop
                    break
        steps.append(step)
        start = end
    return trace._replace(steps=tuple(steps))
