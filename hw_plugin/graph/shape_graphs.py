"""Graphs for a function whose shapes no dummy run shows, such as a block of a vision tower.

A graph serves one set of shapes. Capturing costs more than one eager call saves, and many shapes
never come again, so a set of them is captured the second time that it comes.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from cachetools import LRUCache
from torch import Tensor

from hw_plugin.graph.fusion import fuse
from hw_plugin.graph.memory import Arena
from hw_plugin.graph.recorder import record
from hw_plugin.graph.replay import Graph
from hw_plugin.graph.signature import Signature, flatten, unflatten
from hw_plugin.graph.tiling import tile_exactly

MOST_GRAPHS = 16


class ShapeGraphs:
    def __init__(
        self, forward: Callable[..., Any], arena: Arena, pause: Callable[[], None] | None = None
    ) -> None:
        self._forward, self._arena, self._pause = forward, arena, pause
        self._seen: LRUCache[Hashable, None] = LRUCache(4 * MOST_GRAPHS)
        self._graphs: LRUCache[Hashable, tuple[Graph, Signature]] = LRUCache(MOST_GRAPHS)

    def all(self) -> list[Graph]:
        return [graph for graph, _ in self._graphs.values()]

    def _capture(
        self, signature: Signature, tensors: list[Tensor], metadata: Sequence[Tensor]
    ) -> tuple[Graph, Signature]:
        returned = signature  # Until the module has run.

        def forward(*copies: Tensor) -> list[Tensor]:
            nonlocal returned
            shaped = [copy.view(given.shape) for copy, given in zip(copies, tensors, strict=True)]
            args, kwargs = unflatten(signature, shaped)
            returned, results = flatten(self._forward(*args, **kwargs))
            return results

        trace = tile_exactly(fuse(record(forward, _for_kernels(tensors), metadata)))
        return Graph(trace, trace, range(1), self._arena, self._pause), returned

    def find(self, arguments: object, metadata: Sequence[Tensor] = ()) -> Callable[[], Any] | None:
        """Returns a function that replays the call, or None for new shapes. Capture may raise."""
        signature, tensors = flatten(arguments)
        key = repr(signature), len(metadata), *(tensor.shape for tensor in tensors)
        if key not in self._graphs:
            if key not in self._seen:
                self._seen[key] = None
                return None
            self._graphs[key] = self._capture(signature, tensors, metadata)
            del self._seen[key]
        (graph, returned), inputs = self._graphs[key], [*_for_kernels(tensors), *metadata]
        return lambda: unflatten(returned, graph.replay(0, inputs))


def _for_kernels(tensors: list[Tensor]) -> list[Tensor]:
    return [x.contiguous() if x.dim() else x.view(1) for x in tensors]
