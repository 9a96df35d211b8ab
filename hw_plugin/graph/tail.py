"""Finds the steps at the end of a trace that treat each token alone.

Once the last layer has stored its keys and values, only the tokens whose logits are wanted matter.
A replay moves their rows to the front, and runs those steps as it would for so few tokens.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard, cast

import torch
from torch import Tensor

from hw_plugin.graph import tiling
from hw_plugin.graph.tiling import Columns, Rows, Scratch, Tiled
from hw_plugin.graph.trace import Kernel, Trace, View, temporaries
from hw_plugin.native.described import OPERATORS, with_trait
from hw_plugin.native.library import Input

_ROW_ARGUMENTS = {name: OPERATORS[name].rows for name in with_trait("tail")}
_PRODUCTS = with_trait("product")
# Of attention's arguments: where each request's tokens start, and how many keys each token sees.
_STARTS, _VISIBLE = (OPERATORS["attention"].position[name] for name in ("query_starts", "visible"))
# Those of the two traces.
_TOKENS = 2, 3


class Tail(NamedTuple):
    start: int  # Its first step.
    pitches: dict[int, int]  # The bytes in a row of each temporary that earlier steps leave for it.
    attentions: list[Kernel]

    def inputs_for(self, wanted: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the inputs for a batch of only the `wanted` tokens, each request's last."""
        few = [*inputs]
        for attention in self.attentions:
            starts, visible = attention.arguments[_STARTS], attention.arguments[_VISIBLE]
            few[starts.index] = torch.searchsorted(wanted, inputs[starts.index])
            if visible:
                few[visible.index] = inputs[visible.index][wanted]
        return few


def _is_attention(step: Any) -> TypeGuard[Kernel]:
    return isinstance(step, Kernel) and step.name == "attention"


def _arguments(step: Any) -> Iterator[tuple[Any, bool]]:
    """Yields each argument of a step, and whether it has a row for each token."""
    if isinstance(step, Tiled):
        for argument in (each for kernel in step.kernels for each in kernel.arguments):
            if not isinstance(argument, Scratch):
                yield (argument.view, True) if isinstance(argument, Rows) else (argument, False)
        return
    rows = _ROW_ARGUMENTS.get(step.name, ())
    for index, argument in enumerate(step.arguments):
        if not (step.name == "attention" and isinstance(argument, Input)):
            yield argument, index in rows and argument is not None


def _unbatched(view: View) -> View:
    """Drops the batch dimension of 1 that transformers' models have before their tokens."""
    is_batch = len(view.shape) > 2 and view.shape[0] == 1
    return view._replace(shape=view.shape[1:], stride=view.stride[1:]) if is_batch else view


def spread(few: Tensor, wanted: Tensor) -> Tensor:
    """Puts the first rows of a result back in their tokens' places, among zeros."""
    axis = int(len(few) == 1)
    return torch.zeros_like(few).index_copy_(axis, wanted.long(), few.narrow(axis, 0, len(wanted)))


def _has_a_row_each(views: tuple[Any, Any], traces: tuple[Trace, Trace]) -> bool:
    """Tells whether row i of the view's temporary holds token i's values, and no others."""
    if not all(isinstance(view, View) and isinstance(view.buffer, int) for view in views):
        return False
    first, second = views = _unbatched(views[0]), _unbatched(views[1])
    return (
        first._replace(shape=(second.shape[0], *first.shape[1:])) == second
        and tiling.keeps_to_its_row(first)
        and all(
            (view.shape[0], trace.sizes[cast(int, view.buffer)])
            == (tokens, tokens * tiling.pitch(view))
            for view, trace, tokens in zip(views, traces, _TOKENS, strict=True)
        )
    )


def _treats_tokens_alone(steps: tuple[Any, Any], traces: tuple[Trace, Trace]) -> bool:
    if not isinstance(steps[0], Kernel | Tiled):
        return False
    if _is_attention(step := steps[0]) and not isinstance(step.arguments[_STARTS], Input):
        return False
    pairs = [*zip(*map(_arguments, steps), strict=True)]

    def is_constant(first: Any, second: Any) -> bool:
        sizes = ({trace.sizes[buffer] for trace in traces} for buffer in temporaries(first))
        return (
            first == second
            and not isinstance(first, Input | Columns)
            and all(len(each) == 1 for each in sizes)
        )

    # Some steps have nothing to do with the tokens, such as adding 1 to a norm's weight.
    if isinstance(steps[0], Kernel) and all(is_constant(a, b) for (a, _), (b, _) in pairs):
        return steps[0].name in _ROW_ARGUMENTS
    return all(
        _has_a_row_each((a, b), traces) if has_rows else is_constant(a, b)
        for (a, has_rows), (b, _) in pairs
    )


def find(first: Trace, second: Trace) -> Tail | None:
    """Finds the tail from the traces at 2 and 3 tokens. Returns None if it has no product."""
    traces, start = (first, second), len(first.steps)
    if not all(
        _has_a_row_each(views, traces) for views in zip(first.results, second.results, strict=True)
    ):
        return None
    while start and _treats_tokens_alone((first.steps[start - 1], second.steps[start - 1]), traces):
        start -= 1
    steps = first.steps[start:]
    if not any(isinstance(step, Kernel) and step.name in _PRODUCTS for step in steps):
        return None
    shared = {*temporaries(first.steps[:start])} & {*temporaries((steps, first.results))}
    growth = {buffer: second.sizes[buffer] - first.sizes[buffer] for buffer in shared}
    pitches = {buffer: pitch for buffer, pitch in growth.items() if pitch}
    return Tail(start, pitches, [step for step in steps if _is_attention(step)])
