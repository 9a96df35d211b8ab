"""Memory that the ranks of one host share. kernels/ops/collectives.cpp has its protocol."""

import mmap
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from hw_plugin.native.library import call

_HEADER, _SLOTS, _LINE = 128, 4, 64
# As gloo's. The watchdog ends a wait for a dead rank much sooner.
_TIMEOUT_SECONDS = 1800.0


def host() -> str:
    """Returns a host id, equal for processes on one network that can open each other's files."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    spaces = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid"))
    return " ".join((boot, *spaces, str(os.getuid())))


def row_bytes(capacity: int) -> int:
    return _HEADER + _SLOTS * (capacity + -capacity % _LINE)


class SharedBuffer:
    def __init__(self, memory: Tensor, rank: int) -> None:
        self._memory, self.rank, self.ranks = memory, rank, len(memory)
        self.capacity = (memory.shape[1] - _HEADER) // _SLOTS

    @classmethod
    def open(cls, group: dist.ProcessGroup, members: list[int], capacity: int) -> "SharedBuffer":
        """Maps the buffer. Every rank of `group` must call this, with its own host's ranks."""
        # Unlike a file in /dev/shm, it has no quota, and no crash can leave it behind.
        file, size = os.memfd_create("hw-plugin-collectives"), len(members) * row_bytes(capacity)
        try:
            os.ftruncate(file, size)
            paths = [""] * group.size()
            dist.all_gather_object(paths, f"/proc/{os.getpid()}/fd/{file}", group)
            with open(paths[members[0]], "r+b") as first:
                memory = mmap.mmap(first.fileno(), size)
            dist.barrier(group)
        finally:
            os.close(file)
        rows = torch.frombuffer(memory, dtype=torch.uint8).view(len(members), -1)
        return cls(rows, members.index(group.rank()))

    def share(self, x: Tensor) -> None:
        call("share", self._memory, self.rank, x)

    def join(self, out: Tensor, timeout: float = _TIMEOUT_SECONDS) -> Tensor:
        call("join", out, self._memory, self.rank, timeout)
        return out
