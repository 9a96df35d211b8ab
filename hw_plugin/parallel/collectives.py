"""All-reduce and all-gather: shared memory within a host, and gloo between hosts.

An all-reduce across hosts has three stages. The ranks of each host sum through their shared buffer.
The first rank of each host, its leader, then sums with the other leaders over gloo. Last, each
leader passes the total to its host's ranks. Only the middle stage needs Python, so a graph replays
the other two.
"""

import functools
import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hw_plugin.native import library
from hw_plugin.parallel import interleave
from hw_plugin.parallel.shared_buffer import SharedBuffer

# An operator's arguments must be plain values, so a graph names its group by number.
_groups: "weakref.WeakValueDictionary[int, Collectives]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _sum_in_order(leaders: Any, x: Tensor) -> None:
    """Each host sums one share of every host's `x`, always in the order of the hosts.

    gloo's ring starts each share's sum at another host, so that a token's rounding would depend on
    its place in the batch. This sends as many bytes as the ring does.
    """
    hosts = leaders.size()
    shares = torch.nn.functional.pad(x, (0, -len(x) % hosts)).view(hosts, -1)
    received = torch.empty_like(shares)
    work = leaders.alltoall_base(received, shares, [], [])
    interleave.hand_over()
    work.wait()
    total = functools.reduce(torch.add, received[1:], received[0].float()).to(x.dtype)
    leaders.allgather([list(shares)], [total]).wait()
    x.copy_(shares.view(-1)[: len(x)])


def _exchange(x: Tensor, number: int) -> None:
    """Runs the part of an all-reduce that no kernel can do, which makes it a graph break."""
    if library.is_diverted():
        return
    leaders = _groups[number].leaders
    if leaders and leaders.size() > 2:
        return _sum_in_order(leaders, x.view(-1))
    work = leaders.allreduce([x]) if leaders else None
    interleave.hand_over()
    if work:
        work.wait()


_library = torch.library.Library("hw_plugin", "FRAGMENT")
_library.define("exchange(Tensor(a!) x, int number) -> ()")
_library.impl("exchange", _exchange, "CPU")


class Collectives:
    """A group's all-reduce and all-gather. Shared memory takes `capacity` bytes at a time."""

    def __init__(self, group: dist.ProcessGroup, host: str, capacity: int, overlaps: bool) -> None:
        hosts = [""] * group.size()
        dist.all_gather_object(hosts, host, group)
        self.hosts, self._overlaps = len(set(hosts)), overlaps
        local = [rank for rank, other in enumerate(hosts) if other == host]
        self._buffer = SharedBuffer.open(group, local, capacity)
        self._number = next(_numbers)
        _groups[self._number] = self
        # The group of leaders, on a rank that is one of them.
        self.leaders: Any = None
        if self.hosts == len(hosts):
            self.leaders = group
        elif self.hosts > 1 and group.rank() == local[0]:
            # Not new_group, which the ranks that are left out would have to call too.
            store = dist.PrefixStore("hw_plugin", group.get_group_store())
            place = list(dict.fromkeys(hosts)).index(host)
            self.leaders = dist.ProcessGroupGloo(store, place, self.hosts)

    def all_reduce(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if rows.nbytes <= self._buffer.capacity:
            return self._reduce(rows).view(x.shape)
        pieces = rows.view(1, -1).split(self._buffer.capacity // x.itemsize, 1)
        return torch.cat([self._reduce(piece) for piece in pieces], 1).view(x.shape)

    def _reduce(self, x: Tensor) -> Tensor:
        buffer, out = self._buffer, x.new_empty(x.shape)
        if self.hosts == 1:
            buffer.share(x)
            if self._overlaps:
                torch.ops.hw_plugin.exchange(out, self._number)
            return buffer.join(out)
        if buffer.ranks == 1:
            library.call("copy", out, x)
            torch.ops.hw_plugin.exchange(out, self._number)
            return out
        buffer.share(x)
        torch.ops.hw_plugin.exchange(buffer.join(out), self._number)
        # Only the leader has the total, so a sum of it and the others' zeros broadcasts it.
        buffer.share(out if self.leaders else torch.zeros_like(out))
        return buffer.join(x.new_empty(x.shape))

    def side_by_side(self, x: Tensor) -> Tensor:
        """Gathers every rank's [rows, cols] into [rows, ranks * cols]. Only within one host."""
        out = x.new_empty(len(x), self._buffer.ranks, x.shape[1])
        step = self._buffer.capacity // (x.shape[1] * x.itemsize)
        for piece, place in zip(x.split(step), out.split(step), strict=True):
            self._buffer.share(piece)
            self._buffer.join(place.transpose(0, 1))
        return out.flatten(1)

    def can_gather(self, x: Tensor) -> bool:
        fits = x.dim() == 2 and x.numel() and x.shape[1] * x.itemsize <= self._buffer.capacity
        return bool(self.hosts == 1 and fits and x.dtype in library.FLOAT_TYPES)
