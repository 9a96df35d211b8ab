"""The cores and memory that this process may really use."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hw_plugin.config import cpu_lists, settings


@dataclass(frozen=True)
class Memory:
    total: int
    free: int


def _read(path: Path) -> str:
    """Returns a file's text, or "", as kernel files vary with the version and the controllers."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


class Host:
    """Reads /proc and /sys under `root`."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def _is_in(self, group: Path, pid: int) -> bool:
        return any(str(pid) in _read(file).split() for file in group.rglob("cgroup.procs"))

    def _cgroups(self, controller: str) -> Iterator[Path]:
        """Yields this process's cgroup and all its ancestors, any of which may set a limit."""
        memberships = [
            line.split(":", 2)[1:] for line in _read(self._root / "proc/self/cgroup").splitlines()
        ]
        for line in _read(self._root / "proc/self/mountinfo").splitlines():
            mount, _, filesystem = line.partition(" - ")
            kind, options = filesystem.split()[0], filesystem.split()[-1].split(",")
            if kind != "cgroup2" and not (kind == "cgroup" and controller in options):
                continue
            mounted, mount_point = mount.split()[3:5]
            top = self._root / mount_point.lstrip("/")
            for controllers, group in memberships:
                if ("" if kind == "cgroup2" else controller) not in controllers.split(","):
                    continue
                # A container sees only its own subtree, mounted as the top.
                inside = Path(group).is_relative_to(mounted)
                below = Path(group).relative_to(mounted) if inside else Path()
                yield from (top / part for part in (below, *below.parents))

    def cpu_quota(self) -> float | None:
        """Returns the cgroups' lowest CPU limit, in cores, or None if there is none."""
        quotas = []
        for group in self._cgroups("cpu"):
            quota, period = _read(group / "cpu.max").split() or (
                _read(group / "cpu.cfs_quota_us"),
                _read(group / "cpu.cfs_period_us"),
            )
            if quota.isdecimal():
                quotas.append(int(quota) / int(period))
        return min(quotas, default=None)

    def cores(self, cpus: set[int] | None = None) -> list[list[int]]:
        """Returns `cpus`, by default the affinity mask, grouped by physical core."""
        cores: dict[str, list[int]] = {}
        for cpu in sorted(cpus or os.sched_getaffinity(0)):
            path = self._cpu_folder(cpu) / "topology/thread_siblings_list"
            cores.setdefault(_read(path) or str(cpu), []).append(cpu)
        return list(cores.values())

    def _cpu_folder(self, cpu: int) -> Path:
        return self._root / f"sys/devices/system/cpu/cpu{cpu}"

    def node_of(self, cpu: int) -> int:
        links = self._cpu_folder(cpu).glob("node[0-9]*")
        return next((int(link.name.removeprefix("node")) for link in links), 0)

    def speeds(self, cpus: set[int]) -> dict[int, int]:
        """Returns each CPU's relative speed, by its capacity or top clock, or all 1 if alike."""
        for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
            stated = {cpu: int(_read(self._cpu_folder(cpu) / name) or 0) for cpu in cpus}
            if 0 < min(stated.values()) < max(stated.values()):
                return stated
        return dict.fromkeys(cpus, 1)

    def numa_nodes(self, cpus: set[int] | None = None) -> list[list[list[int]]]:
        """Returns the cores, grouped by NUMA node."""
        nodes: dict[int, list[list[int]]] = {}
        for core in self.cores(cpus):
            nodes.setdefault(self.node_of(core[0]), []).append(core)
        return list(nodes.values())

    def forbidden_nodes(self) -> set[int]:
        """Returns the NUMA nodes that cpuset.mems or `numactl --membind` denies this process."""
        nodes, lists = self._memory_nodes(), (self._status("Mems_allowed_list"), self._bound_to())
        return nodes - nodes.intersection(*map(cpu_lists.parse, filter(None, lists)))

    def _bound_to(self) -> str:
        """Returns the nodes of a binding memory policy. Other policies spill over to any node."""
        # Containers forbid get_mempolicy. The first mapping shows the process's policy, and
        # reading on would have Linux count every page.
        with suppress(OSError), (self._root / "proc/self/numa_maps").open("rb") as maps:
            if found := re.match(rb"\w+ bind(?:=[\w|]+)?:([\d,-]+)", maps.readline()):
                return found[1].decode()
        return ""

    def _memory_nodes(self) -> set[int]:
        return set(cpu_lists.parse(_read(self._root / "sys/devices/system/node/has_memory") or "0"))

    def node_memory(self, node: int) -> Memory:
        rows = map(
            str.split,
            _read(self._root / f"sys/devices/system/node/node{node}/meminfo").splitlines(),
        )
        info = Counter({row[2].rstrip(":"): int(row[3]) * 1024 for row in rows})
        return Memory(
            info["MemTotal"], info["MemFree"] + info["Active(file)"] + info["Inactive(file)"]
        )

    def _status(self, field: str) -> str:
        found = re.search(rf"^{field}:\s*(\S+)", _read(self._root / "proc/self/status"), re.M)
        return found[1] if found else ""

    def threads(self, cpus: set[int] | None = None, ranks: int = 1) -> int:
        """Returns the thread count for a process on `cpus`, one of `ranks` sharing the quota."""
        if chosen := settings.threads():
            return chosen
        count = min(len(self.cores(cpus)), settings.MAX_THREADS)
        quota = self.cpu_quota()
        # Rounding up would have the cgroup freeze every thread for part of each period.
        return count if quota is None else max(1, min(count, math.floor(quota / ranks)))

    def memory(self, promised: Mapping[int, int] | None = None) -> Memory:
        """Returns total and free bytes. `promised` has, by pid, free bytes soon to be taken."""
        promised = promised or {}
        info = _fields(self._root / "proc/meminfo")
        total, free = info["MemTotal"] * 1024, info["MemAvailable"] * 1024
        if forbidden := self.forbidden_nodes():
            allowed = [self.node_memory(node) for node in self._memory_nodes() - forbidden]
            total, free = sum(node.total for node in allowed), sum(node.free for node in allowed)
        free -= sum(promised.values())
        for group in self._cgroups("memory"):
            used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
                limit = _read(group / name)
                if not limit.isdecimal():
                    continue
                # The page cache, which holds the checkpoint just read, gives way on demand.
                stat = _fields(group / "memory.stat")
                cached = sum(
                    stat.get(f"total_{key}", stat.get(key, 0))
                    for key in ("active_file", "inactive_file")
                )
                coming = sum(size for pid, size in promised.items() if self._is_in(group, pid))
                total = min(total, int(limit))
                free = min(free, int(limit) - max(0, int(used) - cached) - coming)
        return Memory(total, max(0, free))

    def peak_resident(self) -> int:
        """Returns the most memory that this process has held, in bytes."""
        return int(self._status("VmHWM")) * 1024

    def _cpu_info(self) -> dict[str, str]:
        fields = (line.partition(":") for line in _read(self._root / "proc/cpuinfo").splitlines())
        return {key.strip(): value.strip() for key, _, value in fields}

    def is_first_zen(self) -> bool:
        """Whether the cores are AMD's Zen 1 or Zen+, which run an AVX2 instruction in halves."""
        info = self._cpu_info()
        return info.get("cpu family") == "23" and int(info["model"]) < 0x30

    def processor(self) -> str:
        info = self._cpu_info()
        # A virtual machine often hides the product's name, but not these numbers.
        keys = "cpu family", "model", "CPU implementer", "CPU part"
        numbers = ", ".join(f"{key} {info[key]}" for key in keys if key in info)
        return f"{info.get('model name', os.uname().machine)} ({numbers.replace('cpu ', '')})"

    def has_flag(self, flag: str) -> bool:
        return flag in _read(self._root / "proc/cpuinfo").split()

    def huge_pages(self) -> bool:
        """Whether asking for transparent huge pages has any effect."""
        modes = _read(self._root / "sys/kernel/mm/transparent_hugepage/enabled")
        return "[always]" in modes or "[madvise]" in modes
