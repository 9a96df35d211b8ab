"""Decides how many threads a rank runs, and on which CPUs."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hw_plugin import Refusal
from hw_plugin.config import cpu_lists, settings
from hw_plugin.host import placement
from hw_plugin.host.resources import Host

Core = list[int]  # Its CPUs, which are several with SMT.

# As fractions of the fastest core's speed. Cores of one kind differ a little, by their best clock.
FAST = 0.85
# Every step waits for the last task of its slowest core, so one this slow costs more than it adds.
TOO_SLOW = 0.4
# On so few cores the API server is always in the way of a thread, which Linux must be free to move.
MOST_UNPINNED = 4


@dataclass(frozen=True)
class Layout:
    """One rank's threads. Those of one memory node are neighbours."""

    cpus: frozenset[int]  # For the whole process.
    threads: Sequence[Sequence[int]]  # The CPUs that each thread may run on.
    nodes: Sequence[int]  # Each thread's memory node.
    bound_to: Literal["core", "node"] | None

    def __str__(self) -> str:
        count = f"{len(self.threads)} thread{'s' * (len(self.threads) > 1)}"
        binding = f"each pinned to its {self.bound_to}" if self.bound_to else "not pinned"
        nodes = ", ".join(f"{n} on node {node}" for node, n in Counter(self.nodes).items())
        spread = f" ({nodes})" if self.bound_to else ""
        cpus = f"CPU{'s' * (len(self.cpus) > 1)} {cpu_lists.join(self.cpus)}"
        return f"{count} on {cpus}, {binding}{spread}"


def _usable_cores(host: Host, cpus: set[int]) -> list[list[Core]]:
    """Returns usable cores by node, with fast and slow interleaved, as threads help neighbours."""
    speeds = host.speeds(cpus)
    best, nodes = max(speeds.values()), []
    for cores in host.numa_nodes(cpus):
        fast = [core for core in cores if speeds[core[0]] >= FAST * best]
        slow = [core for core in cores if TOO_SLOW * best <= speeds[core[0]] < FAST * best]
        places = [(i / len(fast), core) for i, core in enumerate(fast)]
        places += [((i + 0.5) / len(slow), core) for i, core in enumerate(slow)]
        nodes.append([core for _, core in sorted(places)])
    return [cores for cores in nodes if cores]


def _listed_cores(
    host: Host, cpus: set[int], lists: list[list[int]], index: int, ranks: int
) -> list[Core]:
    """Returns the CPUs listed for a rank, each with its own thread as in vLLM's CPU backend."""
    if len(lists) < ranks:
        raise Refusal(
            f"{settings.BINDING} names CPUs for {len(lists)} of this host's {ranks} ranks. "
            "Give a list for each, with | between them, or unset it."
        )
    if missing := set().union(*lists[:ranks]) - cpus:
        raise Refusal(
            f"{settings.BINDING} names CPUs {cpu_lists.join(missing)}, and this process may use "
            f"only {cpu_lists.join(cpus)}. Correct it, or unset it."
        )
    return [[cpu] for cpu in sorted(lists[index][: settings.MAX_THREADS], key=host.node_of)]


def _without_reserved(cores: list[Core]) -> list[Core]:
    if (reserved := settings.reserved_cores()) >= len(cores):
        raise Refusal(
            f"{settings.RESERVED}={reserved} leaves none of a rank's {len(cores)} cores for the "
            "model. Lower it, or unset it."
        )
    return cores[: len(cores) - reserved]


def plan(
    host: Host,
    index: int = 0,
    ranks: int = 1,
    cpus: set[int] | None = None,
    threads: int | None = None,
) -> Layout:
    """Plans the threads of rank `index` of those sharing `cpus`, by default the affinity mask."""
    cpus, binding = cpus or os.sched_getaffinity(0), settings.binding()
    if isinstance(binding, list):
        cores = _listed_cores(host, cpus, binding, index, ranks)
        cpus, count = set().union(*cores), threads or settings.threads() or len(cores)
        owns_cores = count == len(cores)
    else:
        cores = placement.share(_usable_cores(host, cpus), index, ranks)
        if ranks > 1 and binding == "auto":
            cpus = set().union(*cores)
        cores = _without_reserved(cores)
        count = threads or host.threads(set().union(*cores), ranks)
        # With fewer threads than cores, the rest are probably somebody else's.
        owns_cores = count == len(cores) > MOST_UNPINNED

    core_nodes = [host.node_of(core[0]) for core in cores]
    nodes = [core_nodes[thread * len(cores) // count] for thread in range(count)]
    if binding == "nobind" or not (owns_cores or len(set(core_nodes)) > 1):
        return Layout(frozenset(cpus), [sorted(cpus)] * count, nodes[:1] * count, None)
    if owns_cores:
        return Layout(frozenset(cpus), cores, nodes, "core")
    of_node: dict[int, list[int]] = {}
    for core, node in zip(cores, core_nodes, strict=True):
        of_node.setdefault(node, []).extend(core)
    return Layout(frozenset(cpus), [of_node[node] for node in nodes], nodes, "node")
