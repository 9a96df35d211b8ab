"""Shares a host's cores out among the ranks that run on it."""

import itertools
from collections.abc import Sequence
from typing import TypeVar, cast

from hw_plugin.config.vllm_types import VllmConfig

Item = TypeVar("Item")

_LOCAL_ENGINES = "hw_plugin_local_engines"


def _notes(config: VllmConfig) -> dict[str, int]:
    """Returns vLLM's dictionary for plugins, which reaches every process with the configuration."""
    return cast(dict[str, int], config.additional_config)


def note_local_engines(config: VllmConfig) -> None:
    """Saves the local engine count, as vLLM tells each engine of a dense model that it is alone."""
    engines = config.parallel_config.data_parallel_size_local
    if engines > 1:
        _notes(config)[_LOCAL_ENGINES] = engines


def local_place(config: VllmConfig, local_rank: int) -> tuple[int, int]:
    """Returns a worker's index among its deployment's workers on this host, and their number."""
    parallel, engines = config.parallel_config, _notes(config).get(_LOCAL_ENGINES, 1)
    engine = (parallel.data_parallel_rank_local or 0) % engines
    # Only Ray knows how many it has put on this host.
    workers = len(parallel.assigned_physical_gpu_ids or ()) or parallel.local_world_size
    return engine * workers + local_rank % workers, engines * workers


def _part(items: Sequence[Item], index: int, count: int) -> Sequence[Item]:
    """Returns part `index` of `count` even parts. With too few items, neighbours share one."""
    first = index * len(items) // count
    return items[first : max(first + 1, (index + 1) * len(items) // count)]


def _whole_nodes(nodes: Sequence[Sequence[Item]], count: int) -> list[list[Item]]:
    """Gives each rank whole neighbouring nodes, making the smallest share as large as possible."""
    ends = [0, *itertools.accumulate(map(len, nodes))]
    choices = ([0, *cuts, ends[-1]] for cuts in itertools.combinations(ends[1:-1], count - 1))
    best = max(choices, key=lambda cuts: sorted(b - a for a, b in itertools.pairwise(cuts)))
    cores = [core for node in nodes for core in node]
    return [cores[first:last] for first, last in itertools.pairwise(best)]


def _parts_of_nodes(nodes: Sequence[Sequence[Item]], count: int) -> list[list[Item]]:
    """Splits nodes among ranks, putting each in turn on the node where it gets the most cores."""
    ranks = [0] * len(nodes)
    for _ in range(count):
        ranks[max(range(len(nodes)), key=lambda node: len(nodes[node]) / (ranks[node] + 1))] += 1
    return [list(_part(node, i, n)) for node, n in zip(nodes, ranks, strict=True) for i in range(n)]


def share(nodes: Sequence[Sequence[Item]], index: int, count: int) -> list[Item]:
    """Returns one rank's cores, given each NUMA node's. A rank that spans nodes has them whole.

    Ranks wait for each other, so the division that gives the smallest one the most cores wins.
    """
    divisions = [_whole_nodes(nodes, count)] if count <= len(nodes) else []
    divisions.append(_parts_of_nodes(nodes, count))
    return max(divisions, key=lambda shares: min(map(len, shares)))[index]
