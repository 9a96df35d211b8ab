"""One row through every format of weights, dense and in experts, against the memory's rate."""

import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from hw_plugin.formats.gguf import codebooks
from hw_plugin.native import compression, formats, library, ops, pages
from hw_plugin.native.described import Activation
from hw_plugin.native.formats import Format, Packed
from hw_plugin.native.machine import Limits, seconds

from .harness import OURS, Result, Run, turns

# A square layer of Llama-3-8B, and Qwen3-30B-A3B's experts.
_WIDTH = 4096
_HIDDEN, _INNER, _CHOSEN = 2048, 768, 8
# Well beyond any last-level cache.
_BYTES = 1 << 29

# Their bytes, and a call that runs each.
Layers = tuple[int, Sequence[Callable[[], object]]]


def _matrix(format: Format, outputs: int, inputs: int) -> Packed:
    if not format.name.startswith("compressed"):
        shape, dtype = format.spec(outputs, inputs)
        # These bytes mean modest values in nearly every format. An index may be any byte.
        bounds = (0, 256) if format.name.endswith("compact") else (0x28, 0x3C)
        bounds = (120, 128) if format.name == "mxfp4" else bounds  # Its scales are bare exponents.
        data = torch.randint(*bounds, [math.prod(shape) * dtype.itemsize], dtype=torch.uint8)
        return Packed(data.view(dtype).view(shape), format)
    values = (torch.randn(outputs, inputs) / 50).bfloat16()
    format = compression.fitted_format(values)
    return ops.pack(
        values, Packed(torch.empty(format.spec(outputs, inputs)[0], dtype=format.dtype), format)
    )


def _copies(memory: Tensor, matrix: Packed, count: int) -> Tensor:
    size = count * matrix.data.nbytes
    return memory[:size].view(matrix.data.dtype).view(count, *matrix.data.shape).copy_(matrix.data)


def _dense(format: Format, memory: Tensor) -> Layers:
    matrix, x = _matrix(format, _WIDTH, _WIDTH), torch.randn(1, _WIDTH).bfloat16()
    stack = _copies(memory, matrix, len(memory) // matrix.data.nbytes)
    return stack.nbytes, [
        partial(ops.linear, x, matrix._replace(data=data), _WIDTH) for data in stack
    ]


def _experts(format: Format, memory: Tensor) -> Layers:
    up, down = _matrix(format, 2 * _INNER, _HIDDEN), _matrix(format, _HIDDEN, _INNER)
    count = len(memory) // (up.data.nbytes + down.data.nbytes) // _CHOSEN * _CHOSEN
    up = up._replace(data=_copies(memory, up, count))
    down = down._replace(data=_copies(memory[up.data.nbytes :], down, count))
    x, weights = torch.randn(1, _HIDDEN).bfloat16(), torch.ones(1, _CHOSEN)
    layer = partial(ops.experts, x, up, down, _INNER, weights, function=Activation.SILU)
    choices = torch.randperm(count).view(-1, 1, _CHOSEN)
    return up.data.nbytes + down.data.nbytes, [partial(layer, ids) for ids in choices]


def program_seconds(layers: Sequence[Callable[[], object]], runs: int = 4) -> float:
    """Times the layers' kernels as one program, so that no Python comes between.

    The time is the best of `runs`, which is four for the read rate too.
    """
    calls: list[tuple[str, Sequence[object]]] = []
    with library.diverted(lambda name, arguments: calls.append((name, arguments))):
        for layer in layers:
            layer()
    program = array("q")
    for name, given in calls:
        program.extend(library.encode_call(name, *given))
    return min(seconds(library.run, program) for _ in range(runs))


def _bytes_a_second(size: int, layers: Sequence[Callable[[], object]]) -> float:
    return size / program_seconds(layers)


def measure(result: Result, limits: Limits, rounds: int) -> None:
    for name in codebooks.TYPES:
        codebooks.reader(name, expand=False)  # It loads the codebook.
    memory = pages.spread(pages.allocate(_BYTES))
    kinds = {"dense": _dense, "experts": _experts}
    for format, kind in tqdm([*itertools.product(formats.table(), kinds)], unit="format"):
        ours = partial(_bytes_a_second, *kinds[kind](format, memory))
        sides: dict[str, Run] = {OURS: ours, "limit": limits.read_rate}
        for label, name, run in turns(rounds, {f"{format.name}, {kind}": sides}):
            result.add(label, "GB/s", name, run() / 1e9)
