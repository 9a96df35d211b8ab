"""Where large tensors live: on huge pages, which spare a streaming read nearly all of its address
translations, and on the memory nodes of the threads that read them.
"""

import ctypes
import math
import mmap
from collections.abc import Sequence

import torch

from hw_plugin.host import Host
from hw_plugin.native import library, threads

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


def spread(tensor: torch.Tensor, repeats: int = 1) -> torch.Tensor:
    """Puts each thread's part of a new tensor on that thread's node. Call it before any writing.

    Of n threads, the first has the first nth of the tensor, which is how the kernels share out a
    weight's outputs. With `repeats`, the tensor is that many such weights, end to end.
    """
    if (nodes := threads.node_count()) > 1 and tensor.numel():
        memory = tensor.view(repeats, -1).view(torch.uint8)
        # A huge page is all on one node, so it suits only parts that are several of them long.
        if memory.shape[1] < nodes * 4 * HUGE_PAGE:
            before = memory.data_ptr() % mmap.PAGESIZE
            start, size = (
                ctypes.c_void_p(memory.data_ptr() - before),
                ctypes.c_size_t(memory.nbytes + before),
            )
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_NOHUGEPAGE)
        library.call("touch_pages", memory)
    return tensor


def give_back_freed() -> None:
    """malloc would keep freed weights, and the model would be resident twice."""
    ctypes.CDLL(None).malloc_trim(0)
