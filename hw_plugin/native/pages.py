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

# By the address of what `spread` has placed, its repeats and the bytes of each.
_spread: dict[int, tuple[int, int]] = {}


def _advise(address: int, size: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def allocate(size: int) -> torch.Tensor:
    """Returns `size` zero bytes, which take memory only once they are touched."""
    region = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if Host().huge_pages():
        region.madvise(mmap.MADV_HUGEPAGE)
    start = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    return torch.frombuffer(region, dtype=torch.uint8, offset=start, count=max(size, 1))[:size]


def allocate_all(specs: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[torch.Tensor]:
    """Returns tensors of these shapes and types, end to end in one allocation."""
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
            _advise(memory.data_ptr() - before, memory.nbytes + before, mmap.MADV_NOHUGEPAGE)
        library.call("touch_pages", memory)
        _spread[memory.data_ptr()] = repeats, memory.shape[1]
    return tensor


def discard(memory: torch.Tensor) -> None:
    """Gives back the pages that lie wholly within these bytes. What they held is lost."""
    skipped = -memory.data_ptr() % mmap.PAGESIZE
    if (size := (len(memory) - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        _advise(memory.data_ptr() + skipped, size, mmap.MADV_DONTNEED)


def spread_again(memory: torch.Tensor) -> None:
    """Places discarded bytes as they were placed before."""
    repeats, each = _spread.get(memory.data_ptr(), (0, 0))
    if 0 < repeats * each <= len(memory):
        spread(memory[: repeats * each], repeats)


def give_back_freed() -> None:
    """Returns freed memory to Linux. malloc would keep it, and the model be resident twice."""
    ctypes.CDLL(None).malloc_trim(0)
