"""Tensors on huge pages, which spare a streaming read nearly all of its address translations."""

import ctypes
import math
import mmap
from collections.abc import Sequence

import torch

from hw_plugin.host import Host

HUGE_PAGE = 2 << 20
CACHE_LINE = 64


def allocate(size: int) -> torch.Tensor:
    """`size` zero bytes, which take memory only once they are touched."""
    region = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if Host().huge_pages():
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    return torch.frombuffer(region, dtype=torch.uint8, offset=start, count=max(size, 1))[:size]


def allocate_all(specs: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[torch.Tensor]:
    """Tensors of these shapes and types, end to end in one allocation."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
    padded = [size + -size % CACHE_LINE for size in sizes]
    pieces = allocate(sum(padded)).split(padded)
    return [
        piece[:size].view(dtype).view(*shape)
        for piece, size, (shape, dtype) in zip(pieces, sizes, specs, strict=True)
    ]


def give_back_freed() -> None:
    """malloc would keep freed weights, and the model would be resident twice."""
    ctypes.CDLL(None).malloc_trim(0)
