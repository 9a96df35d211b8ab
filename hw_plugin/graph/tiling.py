"""Groups a trace's kernels so that one thread takes a tile of tokens through many of them.

Between one attention and the next, an encoder treats each token alone. Run kernel by kernel, a
large step writes every intermediate result to memory and reads it back. In a tile they stay in the
core's cache, and the threads meet once. A row has the same bits however the rows are cut.

A decoder's weights are too large to read once for each tile. Its groups hold only the light kernels
between the products, such as the norms, the rotary embeddings and the write to the KV cache that
come before attention. The threads then meet once for all of them, and not after each. For
one token, the threads share such a group out by heads.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from hw_plugin.graph import memory
from hw_plugin.graph.trace import Kernel, Trace, View, temporaries
from hw_plugin.native.described import OPERATORS, with_trait

# The kernels that a group may hold, in an encoder and in a decoder.
WITH_PRODUCTS, LIGHT = with_trait("encoder"), with_trait("decoder")

# The most rows in a step of a tower, which can pause only between steps. Ranks must have the same
# steps, so this cannot follow the number of threads.
STEP_ROWS = 3072


class Rows(NamedTuple):
    """A kernel argument that is split among the tiles by rows."""

    view: View


class Columns(NamedTuple):
    """A kernel argument that is split among the tiles along its last dimension."""

    tensor: Any


class Scratch(NamedTuple):
    """A temporary that lives within a group, and so needs room for only a tile's rows."""

    start: int  # In bytes for each row.
    view: View  # Its `buffer` is None.


class Tiled(NamedTuple):
    rows: int
    row_bytes: int  # Of scratch memory.
    kernels: tuple[Kernel, ...]
    head_parts: int = 1  # Into how many its heads may be cut, where its rows are too few.


def _given(kernel: Kernel, positions: Iterable[int]) -> list[Any]:
    return [kernel.arguments[n] for n in positions if kernel.arguments[n] is not None]


def _row_views(kernel: Kernel) -> list[Any]:
    return _given(kernel, OPERATORS[kernel.name].rows)


def _other_arguments(kernel: Kernel) -> list[Any]:
    return [a for n, a in enumerate(kernel.arguments) if n not in OPERATORS[kernel.name].rows]


def _with_rows(kernel: Kernel, change: Callable[[Any], Any]) -> Kernel:
    rows = OPERATORS[kernel.name].rows
    return Kernel(
        kernel.name, tuple(change(a) if i in rows else a for i, a in enumerate(kernel.arguments))
    )


def _outputs(kernels: Sequence[Any]) -> list[View]:
    return [view for kernel in kernels for view in _given(kernel, OPERATORS[kernel.name].written)]


def pitch(view: View) -> int:
    return view.stride[0] * view.dtype.itemsize


def keeps_to_its_row(view: View) -> bool:
    inner = zip(view.shape[1:], view.stride[1:], strict=True)
    return view.offset + sum((size - 1) * stride for size, stride in inner) < view.stride[0]


def _can_tile(steps: Sequence[Any], names: frozenset[str]) -> bool:
    """Whether no tile would touch memory that another writes."""
    if not all(isinstance(step, Kernel) and step.name in names for step in steps):
        return False
    views = [view for step in steps for view in _row_views(step)]
    if not all(isinstance(view, View) and len(view.shape) > 1 for view in views):
        return False
    outputs = _outputs(steps)
    written = {*temporaries(outputs)}
    whole = [*map(_other_arguments, steps)]
    changing = [view for view in views if {*temporaries(view)} & written]
    return (
        len({view.shape[0] for view in views}) == 1
        and all(isinstance(view.buffer, int) for view in outputs)
        and written.isdisjoint(temporaries(whole))
        and all(map(keeps_to_its_row, changing))
        and len({(view.buffer, pitch(view)) for view in changing}) == len(written)
    )


def _pitches(steps: Sequence[Any]) -> list[int]:
    return [pitch(view) for step in steps for view in _row_views(step)]


def _groups(small: Trace, large: Trace, names: frozenset[str]) -> Iterator[slice]:
    """Yields the runs of steps that can be tiled in both traces, and so at any size between."""
    start = 0
    while start < len(small.steps):
        stop = start
        while stop < len(small.steps):
            few, many = small.steps[start : stop + 1], large.steps[start : stop + 1]
            can_tile = _can_tile(few, names) and _can_tile(many, names)
            if not can_tile or _pitches(few) != _pitches(many):
                break
            stop += 1
        if stop > start + 1:
            yield slice(start, stop)
        start = max(stop, start + 1)


def _head_parts(kernels: Sequence[Kernel]) -> int:
    """Returns how many parts the heads can be split into: 1 unless each head is treated alone."""
    written = {view.buffer: view for view in _outputs(kernels)}
    heads: list[int] = []
    for kernel in kernels:
        operator = OPERATORS[kernel.name]
        views = _given(kernel, (n for n in operator.rows if n not in operator.shared))
        if any(len(view.shape) != 3 for view in views):
            return 1
        heads += (view.shape[1] for view in views)
    agree = all(
        _place(written.get(buffer, view)) == _place(view)
        for kernel in kernels
        for view in _row_views(kernel)
        for buffer in temporaries(view)
    )
    return math.gcd(*heads) if agree else 1


def _place(view: View) -> tuple[object, ...]:
    return view.dtype, view.offset, view.shape, view.stride[1:]


def _tiled(kernels: Sequence[Any], private: set[int]) -> Tiled:
    views = [[view for view in _row_views(k) if {*temporaries(view)} & private] for k in kernels]
    pitches = {view.buffer: pitch(view) for own in views for view in own}
    starts, row_bytes = memory.share(views, pitches)

    def cut(view: Any) -> Any:
        if view is None:
            return None
        if {*temporaries(view)} & private:
            return Scratch(starts[view.buffer], view._replace(buffer=None))
        return Rows(view)

    def rewrite(kernel: Kernel) -> Kernel:
        arguments = [*_with_rows(kernel, cut).arguments]
        for index in OPERATORS[kernel.name].columns:
            arguments[index] = Columns(arguments[index])
        return Kernel(kernel.name, tuple(arguments))

    rows = _row_views(kernels[0])[0].shape[0]
    return Tiled(rows, row_bytes, tuple(map(rewrite, kernels)), _head_parts(kernels))


def tile(
    first: Trace, second: Trace, largest: Trace, names: frozenset[str] = WITH_PRODUCTS
) -> tuple[Trace, Trace]:
    """Returns a general graph's first two traces, with a Tiled step for each group of kernels."""
    uses: dict[int, list[int]] = {}
    for time, step in enumerate((*first.steps, first.results)):
        for buffer in temporaries(step):
            uses.setdefault(buffer, []).append(time)
    steps: list[list[Any]] = [[*first.steps], [*second.steps]]
    for group in reversed([*_groups(first, largest, names)]):
        outputs = {*temporaries(_outputs(first.steps[group]))}
        private = {b for b in outputs if group.start <= uses[b][0] and uses[b][-1] < group.stop}
        for own in steps:
            own[group] = [_tiled(own[group], private)]
    return first._replace(steps=(*steps[0],)), second._replace(steps=(*steps[1],))


def _as_matrix(view: Any) -> View | None:
    """Returns the view flattened to a matrix, or None if its rows are not evenly spaced."""
    if not isinstance(view, View) or len(view.shape) < 2:
        return None
    dims = [(n, s) for n, s in zip(view.shape[:-1], view.stride, strict=False) if n > 1]
    if not dims or any(outer != n * s for (_, outer), (n, s) in itertools.pairwise(dims)):
        return None
    shape = math.prod(view.shape[:-1]), view.shape[-1]
    return view._replace(shape=shape, stride=(dims[-1][1], view.stride[-1]))


def _on_matrices(step: Any) -> Any:
    """Flattens a step's image and patch dimensions into rows, where its tensors allow it."""
    if not (isinstance(step, Kernel) and step.name in WITH_PRODUCTS):
        return step
    if not all(map(_as_matrix, _row_views(step))):
        return step
    return _with_rows(step, _as_matrix)


def _some_rows(group: Tiled, start: int, stop: int) -> Tiled:
    def cut(argument: Any) -> Any:
        if not isinstance(argument, Rows | Scratch):
            return argument
        view = argument.view
        offset = view.offset + (start * view.stride[0] if isinstance(argument, Rows) else 0)
        shape = stop - start, *view.shape[1:]
        return argument._replace(view=view._replace(offset=offset, shape=shape))

    kernels = (Kernel(k.name, tuple(map(cut, k.arguments))) for k in group.kernels)
    return group._replace(rows=stop - start, kernels=tuple(kernels))


def _in_pieces(step: Any) -> list[Any]:
    if not isinstance(step, Tiled) or step.rows <= STEP_ROWS:
        return [step]
    count = math.ceil(step.rows / STEP_ROWS)
    bounds = (step.rows * index // count for index in range(count + 1))
    return [_some_rows(step, *pair) for pair in itertools.pairwise(bounds)]


def tile_exactly(trace: Trace) -> Trace:
    """Tiles a trace for a graph of one shape. A group of many rows becomes several steps."""
    trace = trace._replace(steps=tuple(map(_on_matrices, trace.steps)))
    steps = tile(trace, trace, trace)[0].steps
    return trace._replace(steps=tuple(piece for step in steps for piece in _in_pieces(step)))
