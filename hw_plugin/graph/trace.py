"""What one forward pass did, as plain values that can be compared and extrapolated.

A trace is a list of steps. A step is a call of one of our kernels, or a break, which is a call of a
torch operator that we have no kernel for. Their tensors are views of two kinds of memory: fixed
memory, such as a weight, and temporaries, which live within one pass and are known only by number.

Two traces at consecutive token counts differ only in sizes, strides and offsets. Continuing the
line through them gives the trace at any other count, and that is how one graph serves them all.
"""

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class Uncapturable(Exception):
    """Replaying this forward pass could give a wrong answer. The message says why."""


class Fixed:
    """Memory that outlives a step: a weight, the KV cache, a constant. Keeps it alive."""

    def __init__(self, storage: torch.UntypedStorage, literal: bool = False) -> None:
        self.storage = storage
        # A literal is built anew on each pass, so only its contents can be the same.
        address = storage.data_ptr()
        self._identity = ctypes.string_at(address, storage.nbytes()) if literal else address

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._identity == other._identity


class Opaque:
    """A tensor subclass, which only torch can read."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self.tensor is other.tensor


class View(NamedTuple):
    """A tensor. An integer `buffer` numbers a temporary, which the graph gives a place."""

    buffer: int | Fixed
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Kernel(NamedTuple):
    name: str
    arguments: tuple[Any, ...]


class Break(NamedTuple):
    """An operator that we lack. `results` has a View for each new tensor that it returns."""

    operator: Any
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[View | None, ...]


class Trace(NamedTuple):
    steps: tuple[Kernel | Break, ...]
    sizes: tuple[int, ...]  # Of each temporary, in bytes.
    results: tuple[View, ...]


def temporaries(value: object) -> Iterator[int]:
    """Yields the temporaries that a step, or any part of a trace, refers to."""
    if isinstance(value, View):
        if isinstance(value.buffer, int):
            yield value.buffer
    elif isinstance(value, tuple | list):
        for item in value:
            yield from temporaries(item)


def rebuild(model: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    """Returns `items` as a sequence of `model`'s type, which may be a named tuple."""
    return type(model)(*items) if hasattr(model, "_fields") else type(model)(items)


def extrapolate(first: Any, second: Any, distance: int) -> Any:
    """Continues the line through two traces, or parts of them: `second` is at distance 1.

    Where they differ in anything but integers, the result equals no trace.
    """
    if type(first) is not type(second):
        return object()
    if type(first) is int:
        return first + (second - first) * distance
    if isinstance(first, tuple | list) and len(first) == len(second):
        pairs = zip(first, second, strict=True)
        return rebuild(first, [extrapolate(a, b, distance) for a, b in pairs])
    return first if first == second else object()
