"""Shares a host's cores out among the ranks that run on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, cast

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Item = TypeVar("Item")

_LOCAL_ENGINES = "hw_plugin_local_engines"


def _notes(config: VllmConfig) -> dict[str, int]:
    """vLLM's dictionary for plugins, which travels to every process with the configuration."""
    return cast(dict[str, int], config.additional_config)


def note_local_engines(config: VllmConfig) -> None:
    """vLLM tells each engine of a dense model that it is the only one, so this is kept aside."""
    engines = config.parallel_config.data_parallel_size_local
    if engines > 1:
        _notes(config)[_LOCAL_ENGINES] = engines


def local_place(config: VllmConfig, local_rank: int) -> tuple[int, int]:
    """A worker's index among those of its deployment on this host, and how many they are."""
    parallel, engines = config.parallel_config, _notes(config).get(_LOCAL_ENGINES, 1)
    engine = (parallel.data_parallel_rank_local or 0) % engines
    # Only Ray knows how many it has put on this host.
    workers = len(parallel.assigned_physical_gpu_ids or ()) or parallel.local_world_size
    return engine * workers + local_rank % workers, engines * workers


def _part(items: Sequence[Item], index: int, count: int) -> Sequence[Item]:
    """Parts are as even as can be. With more parts than items, neighbours share one."""
    first = index * len(items) // count
    return items[first : max(first + 1, (index + 1) * len(items) // count)]


def share(nodes: Sequence[Sequence[Item]], index: int, count: int) -> list[Item]:
    """One rank's cores, given each NUMA node's. No rank spans nodes unless it has them whole."""
    if count <= len(nodes):
        return [core for node in _part(nodes, index, count) for core in node]
    node = index * len(nodes) // count
    neighbours = [rank for rank in range(count) if rank * len(nodes) // count == node]
    return list(_part(nodes[node], neighbours.index(index), len(neighbours)))
