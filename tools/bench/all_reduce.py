"""The shared-memory all-reduce against gloo on loopback, between two processes."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from vllm.config import ModelConfig

from hw_plugin.host import Host, placement
from hw_plugin.native import library
from hw_plugin.parallel import shared_buffer
from hw_plugin.parallel.collectives import Collectives

from .report import OURS, Result

_CALLS = 500


def _rate(reduce: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(_CALLS):
        reduce()
    return _CALLS / (time.perf_counter() - start)


def _rank(rank: int, folder: str, width: int, dtype: torch.dtype, rounds: int) -> Result:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    cores = placement.share(Host().numa_nodes(), rank, 2)
    os.sched_setaffinity(0, {cpu for core in cores for cpu in core})
    torch.set_num_threads(1)
    library.configure()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    assert dist.group.WORLD
    ours, result = Collectives(dist.group.WORLD, shared_buffer.host(), 1 << 22, False), Result()
    for _ in range(rounds):
        for rows in (1, 16, 64):
            x = torch.zeros(rows, width, dtype=dtype)
            # Ours pays for a call from Python here, which a replayed graph does not.
            for name, reduce in ((OURS, ours.all_reduce), ("gloo", dist.all_reduce)):
                result.add(f"{rows} x {width}", "calls/s", name, _rate(partial(reduce, x)))
    dist.destroy_process_group()
    return result


def measure(arguments: argparse.Namespace) -> Result:
    model = ModelConfig(arguments.model, dtype=arguments.dtype)
    setting: tuple[Any, ...] = model.get_hidden_size(), model.dtype, arguments.rounds
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, spawn) as pool:
        ranks = [pool.submit(_rank, rank, folder, *setting) for rank in range(2)]
        return ranks[0].result()
