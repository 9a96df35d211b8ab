"""The formats of packed weights, read from the kernels' table in kernels/simd/products.cpp."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from hw_plugin.native import library


class Format(NamedTuple):
    name: str
    tag: int
    dtype: torch.dtype  # Of the packed tensor.
    step_inputs: int
    step_elements: int
    panel_outputs: int
    header_steps: int = 0  # In each panel. It depends on the weight, so the table leaves it out.

    def spec(self, outputs: int, inputs: int) -> tuple[tuple[int, int, int], torch.dtype]:
        """Returns the shape and the type of the tensor that holds a weight of this size."""
        panels, steps = -(-outputs // self.panel_outputs), -(-inputs // self.step_inputs)
        return (panels, self.header_steps + steps, self.step_elements), self.dtype

    def panel_bytes(self, inputs: int) -> int:
        return math.prod(self.spec(1, inputs)[0]) * self.dtype.itemsize


class Packed(NamedTuple):
    """A weight as the kernels read it, or a stack of experts' weights."""

    data: Tensor
    format: Format
    # A quantized weight's input i is x[order[i]] * input_scales[i], or 0 where order[i] is -1.
    order: Tensor | None = None
    input_scales: Tensor | None = None

    def arguments(self) -> tuple[Tensor, int]:
        """Returns the arguments that stand for this weight in a kernel call."""
        return self.data, self.format.tag

    def operands(self) -> tuple[Tensor, int, Tensor | None, Tensor | None]:
        """Returns `arguments()` plus the input order and scales, as a matrix product takes."""
        return self.data, self.format.tag, self.order, self.input_scales

    def at(self, index: int) -> "Packed":
        """Returns one matrix of a stack."""
        maps = (each if each is None else each[index] for each in (self.order, self.input_scales))
        return Packed(self.data[index], self.format, *maps)


class Part(NamedTuple):
    """Neighbouring outputs of a layer. The matrices that vLLM fuses may differ in format."""

    packed: Packed
    outputs: int


@functools.cache
def table() -> tuple[Format, ...]:
    """Returns all the formats, in the order of their tags."""
    return tuple(
        Format(row[0], tag, *row[1:]) for tag, row in enumerate(library.describe_formats())
    )


@functools.cache
def named(name: str) -> Format:
    return {format.name: format for format in table()}[name]


def choose(dtype: torch.dtype, bits: int | None = None) -> Format:
    """Returns the integer format of `bits` bits, or without `bits` the float format of `dtype`."""
    return named(f"int{bits}" if bits else str(dtype).removeprefix("torch."))
