"""The graphs of one module, and the choice among them on each call.

A trace lists the kernel calls of one forward pass, and a graph replays them, with its intermediate
tensors in a block of memory called an arena. Where every size and offset in the traces is a linear
function of the token count, one general graph serves every count from 2 up. An exact graph serves
one count: 1, or any count of a module that has no general graph. A graph's inputs are the tensors
among the module's arguments, followed by those of the attention metadata.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from hw_plugin.graph import tail
from hw_plugin.graph.fusion import fuse
from hw_plugin.graph.memory import Arena
from hw_plugin.graph.recorder import record
from hw_plugin.graph.replay import Graph
from hw_plugin.graph.shape_graphs import ShapeGraphs
from hw_plugin.graph.signature import Signature, flatten, unflatten
from hw_plugin.graph.tiling import LIGHT, WITH_PRODUCTS, tile
from hw_plugin.graph.trace import Trace, Uncapturable, extrapolate

Shapes = list[tuple[int, ...]]

# Set on a thread that replays a graph while another thread is in the middle of the same one.
uses_second_arena: ContextVar[bool] = ContextVar("uses_second_arena", default=False)


class Call(NamedTuple):
    """A call's positional and keyword arguments, flattened."""

    signature: Signature
    tensors: list[Tensor]

    @property
    def shapes(self) -> Shapes:
        return [tuple(tensor.shape) for tensor in self.tensors]


class ModuleGraphs:
    """A module's graphs: one for all token counts where possible, or else one for each count."""

    def __init__(self, forward: Callable[..., Any], in_tiles: bool = False) -> None:
        self._forward, self._in_tiles = forward, in_tiles
        self._signature: Signature | None = None
        self._arena, self._second_arena = Arena(), Arena()
        self._twins: dict[Graph, Graph] = {}  # Each graph again, on the second arena.
        self._samples: dict[int, list[Trace]] = {}
        self._shapes: dict[int, Shapes] = {}
        # For an encoder-decoder's first steps, whose sizes follow the encoder's output too.
        self.by_shape = ShapeGraphs(forward, Arena())
        self.general: Graph | None = None
        self.exact: dict[int, Graph] = {}

    def metadata(self) -> list[Tensor]:
        by_layer: Any = get_forward_context().attn_metadata
        return [tensor for layer in self._layers for tensor in by_layer[layer].tensors()]

    def _trace(self, call: Call) -> Trace:
        def forward(*copies: Tensor) -> list[Tensor]:
            args, kwargs = unflatten(call.signature, copies)
            self._returned, results = flatten(self._forward(*args, **kwargs))
            return results

        return fuse(record(forward, call.tensors, self.metadata()))

    def sample(self, tokens: int, call: Call) -> Any:
        """Traces a call of a dummy run, for `build`, and returns zeros in place of its result."""
        if self._signature not in (None, call.signature):
            raise Uncapturable("its arguments differ from step to step")
        self._signature, self._shapes[tokens] = call.signature, call.shapes
        # Layers of one KV group share their metadata, so one layer stands for each group.
        by_layer: Any = get_forward_context().attn_metadata
        self._layers = list({id(metadata): layer for layer, metadata in by_layer.items()}.values())
        trace = self._trace(call)
        self._samples.setdefault(tokens, []).append(trace)
        return unflatten(
            self._returned, [torch.zeros(view.shape, dtype=view.dtype) for view in trace.results]
        )

    def build(self, max_tokens: int, prefill_tokens: int) -> None:
        """Builds the graphs from the sampled traces.

        It needs two each at 1 token and `prefill_tokens`, and one at 2, 3 and `max_tokens`.
        """
        samples, self._samples = self._samples, {}
        self._add_exact(1, *samples[1][:2])
        # The token count is the first size that is 1 in the one dummy run and 2 in the other.
        pairs = zip(self._shapes[1], self._shapes.get(2, ()), strict=False)
        axes = (
            (argument, dim)
            for argument, pair in enumerate(pairs)
            for dim, sizes in enumerate(zip(*pair, strict=True))
            if sizes == (1, 2)
        )
        self._token_axis = next(axes, None)
        # From 2, because torch treats a dimension of 1 as a special case.
        tokens = range(2, max_tokens + 1)
        if len(tokens) > 1:
            # vLLM traces such a module once on a GPU too, so it is written not to branch on the
            # token count. The largest step checks that it is linear in it as well.
            first, second = samples[2][0], samples[3][0]
            if extrapolate(first, second, len(tokens) - 1) == samples[max_tokens][0]:
                grouped = WITH_PRODUCTS if self._in_tiles else LIGHT
                first, second = tile(first, second, samples[max_tokens][0], grouped)
                self.general = Graph(
                    first, second, tokens, self._arena, tail=tail.find(first, second)
                )
        if prefill_tokens and not self.find(prefill_tokens):
            self._add_exact(prefill_tokens, *samples[prefill_tokens][:2])

    def _add_exact(self, tokens: int, trace: Trace, again: Trace) -> None:
        if trace != again:
            raise Uncapturable("two passes over the same batch do different things")
        if not self._in_tiles:
            trace, again = tile(trace, again, trace, LIGHT)
        self.exact[tokens] = Graph(trace, again, range(tokens, tokens + 1), self._arena)

    def capture(self, tokens: int, call: Call) -> None:
        self._add_exact(tokens, self._trace(call), self._trace(call))

    def tokens_of(self, call: Call) -> int | None:
        """Returns the call's token count, or None if it differs from the traces in more."""
        if call.signature != self._signature:
            return None
        shapes, tokens = call.shapes, 1
        if self._token_axis:
            argument, dim = self._token_axis
            tokens = shapes[argument][dim] if dim < len(shapes[argument]) else 1
        if tokens not in self._shapes:
            self._shapes[tokens] = extrapolate(self._shapes[1], self._shapes[2], tokens - 1)
        return tokens if shapes == self._shapes[tokens] else None

    def find(self, tokens: int) -> Graph | None:
        if self.general and tokens in self.general.tokens:
            return self.general
        return self.exact.get(tokens)

    def replay(self, graph: Graph, tokens: int, call: Call, wanted: Tensor | None) -> Any:
        if uses_second_arena.get():
            if graph not in self._twins:
                self._twins[graph] = graph.on(self._second_arena)
            graph = self._twins[graph]
        inputs = [x if x.stride(-1) == 1 else x.contiguous() for x in call.tensors]
        return unflatten(self._returned, graph.replay(tokens, inputs + self.metadata(), wanted))
