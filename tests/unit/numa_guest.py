"""Runs inside the two-node virtual machine of test_numa.py, and prints where pages have landed."""

import ctypes
import itertools
import json
import mmap
import os
from pathlib import Path

import torch

from hw_plugin.host import Host, layout
from hw_plugin.native import machine, ops, pages, threads
from hw_plugin.native.formats import Packed, choose

MOVE_PAGES = 279  # With no nodes to move them to, it says where they are.


def runs(tensor):
    """[node, pages] for each run of the tensor's pages that are on one node."""
    addresses = torch.arange(0, tensor.nbytes, mmap.PAGESIZE) + tensor.data_ptr()
    nodes = torch.empty(len(addresses), dtype=torch.int32)
    arguments = MOVE_PAGES, 0, len(nodes), addresses.data_ptr(), 0, nodes.data_ptr(), 0
    assert ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)) == 0
    return [[node, len([*run])] for node, run in itertools.groupby(nodes.tolist())]


def packed(outputs, count=1):
    weight, format = torch.ones(outputs, 1024), choose(torch.float32)
    shape, dtype = format.spec(*weight.shape)
    (stack,) = pages.allocate_all([((count, *shape), dtype)])
    for matrix in pages.spread(stack, count):
        ops.pack(weight, Packed(matrix, format))
    return runs(stack)


def main():
    own = layout.plan(Host(), threads=6)
    threads.start(own)
    found = {
        "layout": str(own),
        "large": packed(8192),
        "small": packed(256),
        "experts": packed(64, count=3),
        "kv": runs(pages.spread(pages.allocate(64 << 17), 64).fill_(1)),
        "not spread": runs(pages.allocate(1 << 20).fill_(1)),
        "second of two ranks": str(layout.plan(Host(), 1, 2)),
        "memory": Host().memory().total,
    }
    Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+cpuset")
    (group := Path("/sys/fs/cgroup/box")).mkdir()
    (group / "cpuset.mems").write_text("1")
    (group / "cgroup.procs").write_text(str(os.getpid()))
    found["confined"] = Host().memory().total, packed(256), machine.slow_paths()
    print("RESULT", json.dumps(found))


if __name__ == "__main__":
    main()
