"""Replays each block of a multimodal tower, in tiles.

Around its blocks a tower reads the sizes of images and picks features, which has to stay in Python.
"""

import operator
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase

from hw_plugin.graph.eager import Lowered
from hw_plugin.graph.memory import Arena
from hw_plugin.graph.replay import Graph
from hw_plugin.graph.runner import note_no_graph, redirect
from hw_plugin.graph.shape_graphs import ShapeGraphs
from hw_plugin.graph.trace import Uncapturable
from hw_plugin.layers.tower import OnKernels


def _blocks(module: nn.Module, tower: Collection[nn.Module]) -> Iterator[nn.Module]:
    """Yields the tower's blocks: members of the outermost lists that have several linear layers."""
    for child in module.children():
        products = sum(isinstance(inner, LinearBase | nn.Linear) for inner in child.modules())
        in_list = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if in_list and child in tower and products > 1:
            yield child
        else:
            yield from _blocks(child, tower)


def _attributes(block: nn.Module) -> list[object]:
    """Returns the block's attributes, parameters and buffers, which a graph may have frozen."""
    held = (found for m in block.modules() for found in (vars(m), m._parameters, m._buffers))
    return [value for found in held for value in found.values()]


class TowerBlocks:
    """Replays a tower's blocks. An eager block runs the same kernels, and gives the same bits."""

    def __init__(
        self,
        model: nn.Module,
        tower: Collection[nn.Module],
        replays: bool,
        pause: Callable[[], None],
    ) -> None:
        self._replays, self._pause = replays, pause
        self._forwards = {block: block.forward for block in _blocks(model, tower)}
        self._graphs: dict[nn.Module, tuple[ShapeGraphs, list[object]]] = {}
        self._uncapturable: set[nn.Module] = set()
        # Held by a replay, which may be paused part-way while another item is encoded.
        self._arena, self._arena_in_use = Arena(), threading.Lock()
        self.calls: Counter[str] = Counter()
        for block in self._forwards:
            redirect(block, partial(self._forward, block))

    def clear(self) -> None:
        self._graphs, self._arena = {}, Arena()

    def close(self) -> None:
        for block, forward in self._forwards.items():
            redirect(block, forward)
        self.clear()

    def all(self) -> list[Graph]:
        return [graph for graphs, _ in self._graphs.values() for graph in graphs.all()]

    def _run(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with OnKernels():
            return self._forwards[block](*args, **kwargs)

    def _graphs_of(self, block: nn.Module) -> ShapeGraphs:
        now = _attributes(block)
        graphs, then = self._graphs.get(block, (None, []))
        if graphs and len(now) == len(then) and all(map(operator.is_, now, then)):
            return graphs
        if any(isinstance(m, BaseLayerWithLoRA | AttentionLayerBase) for m in block.modules()):
            raise Uncapturable("it has LoRA adapters or a KV cache")
        self._graphs[block] = ShapeGraphs(partial(self._run, block), self._arena, self._pause), now
        return self._graphs[block][0]

    def _find(self, block: nn.Module, arguments: object) -> Callable[..., Any] | None:
        if not self._replays or block in self._uncapturable or self._arena_in_use.locked():
            return None
        try:
            return self._graphs_of(block).find(arguments)
        except Exception as error:
            self._uncapturable.add(block)
            note_no_graph(type(block).__name__, error)
            return None

    def _forward(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            # A graph's inputs are dense, and other strides could choose other kernels.
            args, kwargs = tree_map_only(Tensor, Tensor.contiguous, (args, kwargs))
            replay = self._find(block, (args, kwargs))
            self.calls["replayed" if replay else "eager"] += 1
            if replay:
                with self._arena_in_use:
                    return replay()
            with Lowered():
                return self._run(block, *args, **kwargs)
