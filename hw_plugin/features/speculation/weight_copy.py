"""A 4-bit copy of a model's float weights, which is made while the engine has nothing to do."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from hw_plugin import logger
from hw_plugin.config import slow_paths
from hw_plugin.graph.replay import Graph
from hw_plugin.graph.trace import Fixed, Kernel, View
from hw_plugin.hooks.worker import Runner
from hw_plugin.layers.linear import PackedWeight
from hw_plugin.native import pages, quantized
from hw_plugin.native.described import OPERATORS
from hw_plugin.native.formats import Format, Packed, Part

_FLOATS = "float32", "bfloat16", "float16", "compressed_bfloat16"
# The head's errors go straight into the logits, so it gets more bits than the layers.
_BITS, _HEAD_BITS = 4, 5
# The weights that are rounded at a time. A request that arrives waits for one such piece.
_PIECE = 1 << 20
_SAMPLED_ROWS = 512  # From which the sizes of a weight's columns are estimated.
# The API server is still starting for about this long after the worker is ready.
_FIRST_WAIT = 3.0
# The engine counts as idle once its thread has not run for this long.
_IDLE_SECONDS = 0.1
_WEIGHT_AT = OPERATORS["linear"].position["packed"]


def _view(tensor: Tensor | None) -> View | None:
    if tensor is None:
        return None
    place = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
    return View(Fixed(tensor.untyped_storage()), tensor.dtype, *place)


class WeightCopy:
    def __init__(self, runner: Runner) -> None:
        """Chooses the weights that decoding multiplies by, and takes no memory yet."""
        modules = [*set(runner.model.modules()) - runner.towers()]
        weights: dict[object, Any] = {own: own._parameters.get("weight") for own in modules}
        tables = [module for module in modules if isinstance(module, VocabParallelEmbedding)]
        # A model with no head of its own uses its embeddings.
        heads = [table for table in tables if isinstance(table, ParallelLMHead)] or tables
        used: dict[PackedWeight, int] = {
            weight: _HEAD_BITS if module in heads else _BITS
            for module, weight in weights.items()
            if isinstance(weight, PackedWeight) and (module in heads or module not in tables)
        }
        self._bits: dict[PackedWeight, int] = {
            weight: bits
            for weight, bits in used.items()
            if len(weight.parts) == 1 and weight.packed.format.name in _FLOATS
        }
        self.is_whole = len(self._bits) == len(used)  # If not, the model is quantized already.
        self.float_bytes = sum(weight.numel() * 2 for weight in self._bits)
        self._specs = [self._format(weight).spec(*weight.shape) for weight in self._bits]
        self.bytes = sum(math.prod(shape) for shape, _ in self._specs)
        self._copies: dict[int, Packed] = {}  # By the address of the floats.
        self._graphs: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()
        self._pieces, self._lock = self._round_all(), threading.Lock()
        self.has_ended, self.is_done = threading.Event(), False

    def _format(self, weight: PackedWeight) -> Format:
        two_level = weight.shape[1] % quantized.TWO_LEVEL_INPUTS == 0
        return quantized.integer_format(self._bits[weight], two_level)

    def _round_all(self) -> Iterator[None]:
        for weight, data in zip(self._bits, pages.allocate_all(self._specs), strict=True):
            (outputs, inputs), format = weight.shape, self._format(weight)
            sample = weight.rows(torch.arange(0, outputs, max(outputs // _SAMPLED_ROWS, 1)))
            copy = Packed(
                pages.spread(data), format, None, quantized.column_sizes([sample], inputs)
            )
            rounding = self._bits[weight], copy.input_scales, format.step_inputs > quantized.GROUP
            step = -(-_PIECE // inputs // format.panel_outputs) * format.panel_outputs
            for first in range(0, outputs, step):
                rows = weight.rows(torch.arange(first, min(first + step, outputs)))
                quantized.write(copy, first, quantized.quantize(rows, *rounding))
                yield
            self._copies[weight.packed.data.data_ptr()] = copy
        self.is_done = True
        logger.info("The 4-bit copy of the weights is ready to draft.")

    @torch.inference_mode()
    def advance(self) -> bool:
        """Rounds one more piece, and returns whether there may be more to do."""
        with self._lock:
            try:
                if not self.has_ended.is_set():
                    next(self._pieces)
                    return True
            except StopIteration:
                pass
            except Exception as error:
                slow_paths.note(f"The 4-bit copy for drafting could not be made: {error!r}.")
            self.has_ended.set()
            return False

    def start(self) -> None:
        """Starts a thread that makes the copy whenever the calling thread is idle."""
        clock = time.pthread_getcpuclockid(threading.get_ident())

        def work() -> None:
            self.has_ended.wait(_FIRST_WAIT)
            while not self.has_ended.is_set():
                busy_after = time.clock_gettime(clock) + 0.001
                self.has_ended.wait(_IDLE_SECONDS)
                while time.clock_gettime(clock) < busy_after and self.advance():
                    pass

        threading.Thread(target=work, name="hw-weight-copy", daemon=True).start()

    def stop(self) -> None:
        """Returns once the model's weights are no longer being read."""
        with self._lock:
            self.has_ended.set()

    def _swap(self, kernel: Kernel) -> Kernel:
        if kernel.name != "linear":
            return kernel
        arguments, own = [*kernel.arguments], kernel.arguments[_WEIGHT_AT]
        address = own.buffer.storage.data_ptr() + own.offset * own.dtype.itemsize
        if copy := self._copies.get(address):
            operands = _view(copy.data), copy.format.tag, None, _view(copy.input_scales)
            arguments[_WEIGHT_AT : _WEIGHT_AT + len(operands)] = operands
        return Kernel(kernel.name, tuple(arguments))

    def in_graph(self, graph: Graph) -> Graph:
        """Returns the model's graph with the copy in place of the floats."""
        if graph not in self._graphs:
            self._graphs[graph] = graph.with_kernels(self._swap)
        return self._graphs[graph]

    @contextmanager
    def in_head(self) -> Iterator[None]:
        """Puts the copy in place of the LM head's floats, since no graph holds the head."""
        heads = {weight: weight.parts for weight, bits in self._bits.items() if bits == _HEAD_BITS}
        for weight, (part,) in heads.items():
            weight.parts = [Part(self._copies[part.packed.data.data_ptr()], part.outputs)]
        try:
            yield
        finally:
            for weight, parts in heads.items():
                weight.parts = parts
