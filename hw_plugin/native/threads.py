"""Starts the kernels' threads where a Layout says."""

import os

import torch

from hw_plugin.config import slow_paths
from hw_plugin.host.layout import Layout
from hw_plugin.native import library

_nodes = 1


def node_count() -> int:
    """Returns the number of NUMA nodes that this process's threads are pinned to."""
    return _nodes


def start(layout: Layout) -> None:
    """Starts and pins the threads. Call it before loading: they decide where the weights land."""
    global _nodes
    _nodes, refusal = 1, None
    try:
        if layout.cpus != os.sched_getaffinity(0):
            os.sched_setaffinity(0, layout.cpus)
    except OSError as error:
        refusal = str(error)
    library.configure(threads=len(layout.threads))
    if layout.bound_to and not refusal:
        width, nodes = max(map(len, layout.threads)), len(set(layout.nodes))
        table = [[*cpus, *[-1] * (width - len(cpus))] for cpus in layout.threads]
        try:
            library.call("place_threads", torch.tensor(table), nodes)
            _nodes = nodes
        except library.KernelError as error:
            refusal = str(error)
    if refusal:
        slow_paths.note(
            f"The threads are not pinned, nor the weights placed near them ({refusal}). "
            "Let this container call sched_setaffinity."
        )
