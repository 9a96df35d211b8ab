"""Gives a trace's temporaries their places in one block of memory."""

from collections.abc import Iterable, Mapping

import torch

from hw_plugin.graph.trace import Trace, temporaries
from hw_plugin.native import pages

# Keeps buffers whose sizes are powers of two from all starting in the same cache set.
_STAGGER = 5 * pages.CACHE_LINE


def plan(trace: Trace) -> tuple[dict[int, int], int]:
    return share((*trace.steps, trace.results), dict(enumerate(trace.sizes)), _STAGGER)


def share(
    steps: Iterable[object], sizes: Mapping[int, int], gap: int = 0
) -> tuple[dict[int, int], int]:
    """Returns each temporary's offset, and the total size. Disjoint lifetimes share a slot."""
    uses = [sorted(set(temporaries(step))) for step in steps]
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    slot_of: dict[int, int] = {}
    capacities: list[int] = []
    free: list[int] = []
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in slot_of:
                continue
            fitting = [slot for slot in free if capacities[slot] >= sizes[buffer]]
            if fitting:
                slot_of[buffer] = min(fitting, key=capacities.__getitem__)
                free.remove(slot_of[buffer])
            else:
                slot_of[buffer] = len(capacities)
                capacities.append(sizes[buffer])
        free += (slot_of[buffer] for buffer in buffers if last_use[buffer] == time)
    starts = [0]
    for capacity in capacities:
        starts.append(starts[-1] + capacity + -capacity % pages.CACHE_LINE + gap)
    return {buffer: starts[slot] for buffer, slot in slot_of.items()}, starts[-1]


class Arena:
    """Memory for graphs that never run at the same time."""

    def __init__(self) -> None:
        self._block = torch.empty(0, dtype=torch.uint8)

    def at_least(self, size: int) -> torch.UntypedStorage:
        if size > self._block.numel():
            # Earlier graphs keep the old block. Doubling bounds the sum of those.
            self._block = pages.allocate(max(size, 2 * self._block.numel()))
        return self._block.untyped_storage()
