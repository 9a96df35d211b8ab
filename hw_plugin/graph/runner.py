"""Stands in for the `forward` of each module that vLLM would compile, and replays it."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from vllm.forward_context import get_forward_context

from hw_plugin import logger
from hw_plugin.config import slow_paths
from hw_plugin.config.subclassing import extend
from hw_plugin.graph.eager import Lowered
from hw_plugin.graph.module_graphs import Call, ModuleGraphs
from hw_plugin.graph.replay import Graph
from hw_plugin.graph.signature import flatten_call
from hw_plugin.graph.trace import Uncapturable

# Runs the model on a made-up batch of so many tokens.
DummyRun = Callable[[int], object]


class _Replayed(nn.Module):
    replay_or_run: Callable[..., object]

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.replay_or_run(*args, **kwargs)


def redirect(module: nn.Module, forward: Callable[..., object]) -> None:
    """Makes `forward` stand in for the module's own."""
    extend(module, _Replayed).replay_or_run = forward


def note_no_graph(name: str, error: Exception) -> None:
    reason = error if isinstance(error, Uncapturable) else f"tracing it raised {error!r}"
    slow_paths.note(f"{name} runs eagerly, with no graph: {reason}.")


class GraphRunner:
    """Captures a model's graphs from dummy runs, and then serves each call from one if it can."""

    def __init__(
        self,
        model: nn.Module,
        compiled: Sequence[nn.Module],
        max_requests: int,
        max_tokens: int,
        in_tiles: bool = False,
    ) -> None:
        """Wraps each module's `forward`. `in_tiles` suits long steps: see tiling.py."""
        self._in_tiles = in_tiles
        self._name, self._compiled = type(model).__name__, bool(compiled)
        self._max_requests, self._max_tokens = max_requests, max_tokens
        self._forwards = {module: module.forward for module in compiled or [model]}
        self._dummy_tokens = 0  # Those of the dummy run that is being traced, if one is.
        self._graphs: dict[nn.Module, ModuleGraphs] = {}
        # The rows of the next call's results that will be read, if not all will.
        self.wanted_rows: Tensor | None = None
        # While this is set, it gives the graph to replay in place of each one.
        self.swap: Callable[[Graph], Graph] | None = None
        self.steps: Counter[str] = Counter()
        for module in self._forwards:
            redirect(module, functools.partial(self._forward, module))

    def close(self) -> None:
        for module, forward in self._forwards.items():
            redirect(module, forward)
        self.clear()

    def clear(self) -> None:
        """Drops all graphs, so that every step runs eagerly until the next capture."""
        self._graphs = {}

    def all(self) -> list[Graph]:
        graphs = self._graphs.values()
        found = ((own.general, *own.exact.values(), *own.by_shape.all()) for own in graphs)
        return [graph for own in found for graph in own if graph]

    def covers(self, tokens: int) -> bool:
        return bool(self._graphs) and all(own.find(tokens) for own in self._graphs.values())

    def capture(self, dummy_run: DummyRun, prefill_tokens: int = 0) -> None:
        """Drops all graphs and captures again, for a step of `prefill_tokens` too."""
        start = time.perf_counter()
        self.clear()
        try:
            self._trace_dummies(dummy_run, prefill_tokens)
            if not self._graphs:
                raise Uncapturable("vLLM would compile no part of it")
            for graphs in self._graphs.values():
                graphs.build(self._max_tokens, prefill_tokens)
        except Exception as error:
            self._give_up(error)
            return
        largest = [own.general or own.exact[1] for own in self._graphs.values()]
        logger.info(
            "Captured the forward pass in %.1f s: %d kernels and %d breaks.",
            time.perf_counter() - start,
            sum(graph.kernels for graph in largest),
            sum(len(graph.breaks) for graph in largest),
        )
        if self._max_tokens > 2 and not all(own.general for own in self._graphs.values()):
            slow_paths.note(
                f"{self._name} may depend on the number of tokens, so each decode "
                "batch size is captured when it first comes, and longer steps run eagerly."
            )
        if foreign := Counter(name for graph in largest for name in graph.slow_breaks):
            counts = ", ".join(f"{n} x {name}" for name, n in foreign.most_common())
            slow_paths.note(f"Graph replay stops for operators that run on torch: {counts}.")

    def _trace_dummies(self, dummy_run: DummyRun, prefill_tokens: int) -> None:
        counts = 1, 1, 2, 3, self._max_tokens, prefill_tokens, prefill_tokens
        errors = []
        # Data-parallel ranks in lockstep meet at the start of every dummy run. So a rank whose
        # trace has failed still makes the remaining runs, or the others would wait for ever.
        for count in counts if self._compiled else ():
            if 0 < count <= self._max_tokens:
                self._dummy_tokens = count
                try:
                    dummy_run(count)
                except Exception as error:
                    errors.append(error)
                finally:
                    self._dummy_tokens = 0
        if errors:
            raise errors[0]

    def _give_up(self, error: Exception) -> None:
        self.clear()
        note_no_graph(self._name, error)

    def _choose(
        self, graphs: ModuleGraphs, arguments: Any, wanted: Tensor | None
    ) -> Callable[[], Any] | None:
        """Returns a function that replays this call, or None if no graph can."""
        try:
            if get_forward_context().skip_compiled:
                return graphs.by_shape.find(arguments, graphs.metadata())
            call = Call(*flatten_call(*arguments))
            if not (tokens := graphs.tokens_of(call)):
                slow_paths.note(f"{self._name} runs eagerly in steps with unusual arguments.")
                return None
            if tokens <= self._max_requests and not graphs.find(tokens):
                graphs.capture(tokens, call)
        except Exception as error:
            self._give_up(error)
            return None
        graph = graphs.find(tokens)
        if graph and self.swap:
            graph = self.swap(graph)
        return functools.partial(graphs.replay, graph, tokens, call, wanted) if graph else None

    def _forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        wanted, self.wanted_rows = self.wanted_rows, None
        if self._dummy_tokens:
            new = ModuleGraphs(self._forwards[module], self._in_tiles)
            graphs = self._graphs.setdefault(module, new)
            return graphs.sample(self._dummy_tokens, Call(*flatten_call(args, kwargs)))
        if module in self._graphs:
            usual = get_forward_context().attn_metadata
            if usual and (replay := self._choose(self._graphs[module], (args, kwargs), wanted)):
                self.steps["replayed"] += 1
                return replay()
        self.steps["eager"] += 1
        with Lowered():
            return self._forwards[module](*args, **kwargs)
