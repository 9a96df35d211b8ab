"""Stands in for a model's forward pass, and replays it where that is safe."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger

from hw_plugin import slow_paths
from hw_plugin.graph.fusion import fuse
from hw_plugin.graph.memory import Arena
from hw_plugin.graph.recorder import record
from hw_plugin.graph.replay import Graph
from hw_plugin.graph.signature import Returned, Signature
from hw_plugin.graph.trace import Trace, Uncapturable, extrapolate
from hw_plugin.native import library
from hw_plugin.parallel import turns

logger = init_logger("vllm.hw_plugin")

# Runs the model on a made-up batch of so many tokens.
DummyRun = Callable[[int], object]


class GraphRunner:
    """One graph serves every token count where it can. Otherwise each decode size gets its own."""

    def __init__(self, model: nn.Module, max_requests: int, max_tokens: int) -> None:
        self._model = model
        self._eager = model.forward
        self._max_requests, self._max_tokens = max_requests, max_tokens
        self._traces: list[Trace] | None = None
        self.steps: Counter[str] = Counter()
        self.clear()
        model.forward = self._forward

    def close(self) -> None:
        del self._model.forward
        self.clear()

    def clear(self) -> None:
        """Until the next capture, every step runs eagerly."""
        self._signature: Signature | None = None
        self._arena, self._second_arena = Arena(), Arena()
        self._twins: dict[Graph, Graph] = {}  # For the second half of a split batch.
        self.general: Graph | None = None
        self.exact: dict[int, Graph] = {}

    def capture(self, dummy_run: DummyRun, prefill_tokens: int = 0) -> None:
        """Drops all graphs and captures again, for a step of `prefill_tokens` too."""
        start = time.perf_counter()
        self.clear()
        try:
            self._add_exact(1, *self._trace_dummies(dummy_run, 1, 1))
            self._add_general(dummy_run)
            if prefill_tokens and not self.find(prefill_tokens):
                traces = self._trace_dummies(dummy_run, prefill_tokens, prefill_tokens)
                self._add_exact(prefill_tokens, *traces)
        except Exception as error:
            self._give_up(error)
            return
        graph = self.general or self.exact[1]
        logger.info(
            "Captured the forward pass in %.1f s: %d kernels and %d breaks.",
            time.perf_counter() - start,
            graph.kernels,
            len(graph.breaks),
        )
        if foreign := Counter(graph.slow_breaks):
            counts = ", ".join(f"{n} x {name}" for name, n in foreign.most_common())
            slow_paths.note(f"Graph replay stops for operators that run on torch: {counts}.")

    def _give_up(self, error: Exception) -> None:
        self.clear()
        reason = error if isinstance(error, Uncapturable) else f"tracing it raised {error!r}"
        slow_paths.note(f"{type(self._model).__name__} runs eagerly, with no graph: {reason}.")

    def _trace_dummies(self, dummy_run: DummyRun, *counts: int) -> list[Trace]:
        self._traces = []
        try:
            for count in counts:
                dummy_run(count)
            return self._traces
        finally:
            self._traces = None

    def _trace(self, arguments: dict[str, Any]) -> Trace:
        metadata = get_forward_context().attn_metadata
        signature = Signature.of(arguments, metadata)
        if self._signature not in (None, signature):
            raise Uncapturable("its arguments differ from step to step")
        self._signature = signature
        inputs = signature.inputs(arguments, metadata)

        def forward() -> list[Any]:
            # The model works on the graph's own copies, which it is free to slice and change.
            copies = [given.new_empty(given.shape) for given in inputs[: len(signature.arguments)]]
            for copy, given in zip(copies, inputs, strict=False):
                library.call("copy", copy, given)
            result = self._eager(**arguments | signature.as_arguments(copies))
            self._returned = Returned.of(result)
            return self._returned.flatten(result)

        return fuse(record(forward, inputs))

    def _add_exact(self, tokens: int, trace: Trace, again: Trace) -> None:
        if trace != again:
            raise Uncapturable("two passes over the same batch do different things")
        self.exact[tokens] = Graph(trace, again, range(tokens, tokens + 1), self._arena)

    def _add_general(self, dummy_run: DummyRun) -> None:
        # From 2, because torch treats a dimension of 1 as a special case.
        tokens = range(2, self._max_tokens + 1)
        if len(tokens) < 2:
            return
        # A model that vLLM may compile is traced once on a GPU too, so it is written not to
        # branch on the token count. The largest step checks that it is linear in it as well.
        if any(hasattr(module, "do_not_compile") for module in self._model.modules()):
            first, second, last = self._trace_dummies(dummy_run, 2, 3, tokens[-1])
            if extrapolate(first, second, len(tokens) - 1) == last:
                self.general = Graph(first, second, tokens, self._arena)
                return
        slow_paths.note(
            f"{type(self._model).__name__} may depend on the number of tokens, so each decode "
            "batch size is captured when it first comes, and longer steps run eagerly."
        )

    def find(self, tokens: int) -> Graph | None:
        if self.general and tokens in self.general.tokens:
            return self.general
        return self.exact.get(tokens)

    def _forward(self, *positional: Any, **arguments: Any) -> Any:
        if self._traces is not None:
            self._traces.append(self._trace(arguments))
            views = self._traces[-1].results
            return self._returned.rebuild([torch.empty(v.shape, dtype=v.dtype) for v in views])
        signature = self._signature
        if signature and not positional and signature.takes(arguments):
            metadata, tokens = get_forward_context().attn_metadata, arguments["positions"].shape[-1]
            if metadata and tokens <= self._max_requests and not self.find(tokens):
                try:
                    self._add_exact(tokens, self._trace(arguments), self._trace(arguments))
                except Exception as error:
                    self._give_up(error)
            if metadata and (graph := self.find(tokens)):
                self.steps["replayed"] += 1
                if turns.lane():
                    if graph not in self._twins:
                        self._twins[graph] = graph.on(self._second_arena)
                    graph = self._twins[graph]
                results = graph.replay(tokens, signature.inputs(arguments, metadata))
                return self._returned.rebuild(results)
        self.steps["eager"] += 1
        return self._eager(*positional, **arguments)
