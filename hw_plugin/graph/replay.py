"""Makes a trace (see trace.py) runnable.

Each run of consecutive kernels is encoded as one program, an array of integers that the library
executes in a single call. The torch operators between those runs are called from Python. Every
temporary gets a fixed place in an arena, so a program can hold plain addresses.

A program at any token count is `base + slope * distance`, where `distance` is how far that count is
from the graph's first. Binding works this out, and is kept until the count changes.
"""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hw_plugin.graph import memory
from hw_plugin.graph.eager import run_on_torch
from hw_plugin.graph.tail import Tail, spread
from hw_plugin.graph.tiling import Columns, Rows, Scratch, Tiled
from hw_plugin.graph.trace import Break, Fixed, Kernel, Opaque, Trace, View, extrapolate, rebuild
from hw_plugin.native import library

Segment = Callable[[Sequence[Tensor]], None]


def _is_slow(step: Break) -> bool:
    """Tells whether a break is slow. Ours are by design, and integer arithmetic is nearly free."""
    if step.operator.namespace == "hw_plugin":
        return False
    leaves = tree_leaves((step.arguments, step.results), is_leaf=lambda x: isinstance(x, View))
    views = [leaf for leaf in leaves if isinstance(leaf, View)]
    return step.operator.namespace != "aten" or any(view.dtype.is_floating_point for view in views)


def _may_be_long(step: Any) -> bool:
    return isinstance(step, Tiled) or step.name in ("linear", "packed_attention")


class Graph:
    """Serves `tokens`, a range of token counts, given the traces at the first two of them.

    Every size, stride and offset is taken to be linear in the token count. `pause` is called before
    each step that may be long, and so never between the two halves of an all-reduce.
    """

    def __init__(
        self,
        first: Trace,
        second: Trace,
        tokens: range,
        arena: memory.Arena,
        pause: Callable[[], None] | None = None,
        tail: Tail | None = None,
    ) -> None:
        self.tokens, self._tail, self._arena = tokens, tail, arena
        # A constant that each pass builds anew has another address in each trace. This gives the
        # second trace the first one's constants, so that no address changes with the token count.
        second = extrapolate(first, second, 1)
        breaks = [step for step in first.steps if isinstance(step, Break)]
        self.breaks = [str(step.operator) for step in breaks]
        self.slow_breaks = [str(step.operator) for step in breaks if _is_slow(step)]
        counts = (len(step.kernels) if isinstance(step, Tiled) else 1 for step in first.steps)
        self.kernels = sum(counts) - len(self.breaks)
        # Holding the trace keeps alive all the memory that the programs point into.
        self._first, self._second = first, second
        self._offsets, size = memory.plan(extrapolate(first, second, len(tokens) - 1))
        self._storage = arena.at_least(size)
        self._binders: list[Callable[[int], Segment]] = []
        split = tail.start if tail else len(first.steps)
        pairs = zip(first.steps[:split], second.steps[:split], strict=True)
        for native, group in itertools.groupby(pairs, lambda pair: not isinstance(pair[0], Break)):
            if not native:
                self._binders += (self._break(*pair) for pair in group)
            elif not pause:
                self._binders.append(self._program(*zip(*group, strict=True)))
            else:
                for one, other in group:
                    if _may_be_long(one):
                        self._binders.append(lambda _: lambda inputs: pause())
                    self._binders.append(self._program([one], [other]))
        if tail:
            self._binders.append(self._program(first.steps[split:], second.steps[split:]))
        self._bound: tuple[int, list[Segment], Sequence[Tensor]] | None = None

    def on(self, arena: memory.Arena) -> "Graph":
        """Returns a copy on another arena, which can run between this graph's breaks."""
        return Graph(self._first, self._second, self.tokens, arena, tail=self._tail)

    def with_kernels(self, change: Callable[[Kernel], Kernel]) -> "Graph":
        """Returns a copy on the same arena, with `change` applied to each untiled kernel."""
        first, second = (
            trace._replace(steps=tuple(change(s) if type(s) is Kernel else s for s in trace.steps))
            for trace in (self._first, self._second)
        )
        return Graph(first, second, self.tokens, self._arena, tail=self._tail)

    def _realise(self, value: Any) -> Any:
        if isinstance(value, Opaque):
            return value.tensor
        if isinstance(value, View):
            storage, offset = self._storage, value.offset
            if isinstance(value.buffer, Fixed):
                storage = value.buffer.storage
            else:
                offset += self._offsets[value.buffer] // value.dtype.itemsize
            return torch.empty(0, dtype=value.dtype).set_(
                storage, offset, value.shape, value.stride
            )
        if isinstance(value, tuple | list):
            return rebuild(value, [self._realise(item) for item in value])
        return value

    def _argument_words(self, value: object) -> list[int]:
        if isinstance(value, Rows):
            return [library.ROWS, *library.encode(self._realise(value))]
        if isinstance(value, Columns):
            return [library.COLUMNS, *library.encode(self._realise(value))]
        if isinstance(value, Scratch):
            _, dtype, offset, shape, stride = value.view
            tensor = library.TYPE_CODES[dtype], len(shape), offset * dtype.itemsize, *shape, *stride
            return [library.SCRATCH, value.start, *tensor]
        return library.encode([self._realise(value)])

    def _words(self, steps: Sequence[Kernel | Tiled]) -> Iterator[int]:
        for step in steps:
            if isinstance(step, Tiled):
                rows, row_bytes, kernels, head_parts = step
                yield from (library.TILED, rows, row_bytes, head_parts, len(kernels))
                yield from self._words(kernels)
                continue
            yield from (library.operator_id(step.name), len(step.arguments))
            for argument in step.arguments:
                yield from self._argument_words(argument)

    def _encode(self, steps: Sequence[Kernel | Tiled]) -> np.ndarray:
        return np.fromiter(self._words(steps), np.int64)

    def _program(self, first: Sequence[Any], second: Sequence[Any]) -> Callable[[int], Segment]:
        base = self._encode(first)
        slope = self._encode(second) - base

        def bind(distance: int) -> Segment:
            program = array("q", (base + slope * distance).tobytes())
            return lambda inputs: library.run(program, inputs)

        return bind

    def _break(self, first: Any, second: Any) -> Callable[[int], Segment]:
        def bind(distance: int) -> Segment:
            step = self._realise(extrapolate(first, second, distance))
            keywords = dict(step.keywords)

            def run(inputs: Sequence[Tensor]) -> None:
                returned = tree_leaves(run_on_torch(step.operator, step.arguments, keywords))
                for place, value in zip(step.results, returned, strict=True):
                    if place is not None:
                        place.copy_(value)

            return run

        return bind

    def _finish_only(
        self, wanted: Tensor, tokens: int, tail: Tail, inputs: Sequence[Tensor]
    ) -> None:
        for buffer, pitch in tail.pitches.items():
            rows = self._realise(View(buffer, torch.uint8, 0, (tokens, pitch), (pitch, 1)))
            rows[: len(wanted)] = rows[wanted]
        self._binders[-1](len(wanted) - self.tokens.start)(tail.inputs_for(wanted, inputs))

    def replay(
        self, tokens: int, inputs: Sequence[Tensor], wanted: Tensor | None = None
    ) -> list[Tensor]:
        """Runs the graph. With `wanted`, only those result rows count; others may be zeros.

        They are in order, and are the last one or more of each request.
        """
        if self._bound is None or self._bound[0] != tokens:
            distance = self.tokens.index(tokens)
            result = extrapolate(self._first.results, self._second.results, distance)
            self._bound = tokens, [bind(distance) for bind in self._binders], self._realise(result)
        _, segments, results = self._bound
        if self._tail and wanted is not None:
            for segment in segments[:-1]:
                segment(inputs)
            self._finish_only(wanted, tokens, self._tail, inputs)
            return [spread(result, wanted) for result in results]
        for segment in segments:
            segment(inputs)
        return [result.clone() for result in results]  # The next replay reuses the arena.
