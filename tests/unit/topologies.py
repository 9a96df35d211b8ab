"""Real machines' CPUs and memory nodes, laid out as Linux shows them under /sys and /proc.

The numbering and the clocks are those of `lscpu` reports that the machines' owners have published.
"""

from dataclasses import dataclass, field

from hw_plugin.config import cpu_lists
from hw_plugin.host import Host

GIB = 1 << 30


@dataclass(frozen=True)
class Topology:
    nodes: list[str]  # Each one's CPUs.
    siblings: dict[int, int]  # From the first CPU of a core with SMT to its second.
    node_gib: int
    clocks: dict[str, int] = field(default_factory=dict)  # In kHz.

    @property
    def cpus(self):
        return {cpu for node in self.nodes for cpu in cpu_lists.parse(node)}

    def host(self, root, mems=None):
        count, size = len(self.nodes), self.node_gib << 20
        files = {
            "proc/meminfo": f"MemTotal: {count * size} kB\nMemAvailable: {count * size // 2} kB",
            "proc/self/status": f"Mems_allowed_list:\t{mems or f'0-{count - 1}'}",
            "sys/devices/system/node/has_memory": f"0-{count - 1}",
        }
        partners = self.siblings | {second: first for first, second in self.siblings.items()}
        for node, cpus in enumerate(self.nodes):
            rows = {"MemTotal": size, "MemFree": size // 4, "Inactive(file)": size // 4}
            text = "\n".join(f"Node {node} {name}: {kb} kB" for name, kb in rows.items())
            files[f"sys/devices/system/node/node{node}/meminfo"] = text
            for cpu in cpu_lists.parse(cpus):
                folder, core = f"sys/devices/system/cpu/cpu{cpu}", {cpu, partners.get(cpu, cpu)}
                files[f"{folder}/node{node}"] = ""
                files[f"{folder}/cpu_capacity"] = "1024"
                files[f"{folder}/topology/thread_siblings_list"] = cpu_lists.join(core)
        for cpus, clock in self.clocks.items():
            for cpu in cpu_lists.parse(cpus):
                files[f"sys/devices/system/cpu/cpu{cpu}/cpufreq/cpuinfo_max_freq"] = clock
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        return Host(root)


# Two Xeon Platinum 8488C.
XEON = Topology(["0-47,96-143", "48-95,144-191"], {cpu: cpu + 96 for cpu in range(96)}, 384)
# One EPYC 7A53, as four nodes.
EPYC = Topology(
    ["0-15,64-79", "16-31,80-95", "32-47,96-111", "48-63,112-127"],
    {cpu: cpu + 64 for cpu in range(64)},
    128,
)
GRAVITON4 = Topology(["0-95"], {}, 192)
# A Core i5-12600K: six performance cores with SMT, and four efficient ones.
HYBRID = Topology(
    ["0-15"], {cpu: cpu + 1 for cpu in range(0, 12, 2)}, 32, {"0-11": 4900000, "12-15": 3600000}
)
