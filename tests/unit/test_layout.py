"""Where threads and ranks go, on real machines' topologies."""

import os
import platform
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from hw_plugin import Refusal
from hw_plugin.config import cpu_lists, settings
from hw_plugin.host import Memory, layout
from tests.unit.topologies import EPYC, GIB, GRAVITON4, HYBRID, XEON
from tools import suggestion


@pytest.fixture
def plan(tmp_path, monkeypatch):
    for name in ("HW_PLUGIN_THREADS", settings.BINDING, settings.RESERVED):
        monkeypatch.delenv(name, raising=False)

    def plan(topology, ranks=1, cpus=None):
        host = topology.host(tmp_path / str(len(topology.nodes)))
        cpus = {*cpu_lists.parse(cpus)} if cpus else topology.cpus
        return [layout.plan(host, index, ranks, cpus) for index in range(ranks)]

    return plan


def cpus_of(layouts):
    return [cpu_lists.join(own.cpus) for own in layouts]


@pytest.mark.parametrize(
    ("topology", "per_node"),
    [(XEON, [48] * 2), (EPYC, [16] * 4), (GRAVITON4, [96]), (HYBRID, [10])],
)
def test_one_rank_pins_a_thread_to_each_core_node_by_node(plan, topology, per_node):
    (own,) = plan(topology)
    assert own.bound_to == "core"
    assert own.nodes == [node for node, count in enumerate(per_node) for _ in range(count)]
    assert sorted(cpu for core in own.threads for cpu in core) == sorted(topology.cpus)
    for core, node in zip(own.threads, own.nodes, strict=True):
        assert {*core} <= {*cpu_lists.parse(topology.nodes[node])}
        assert core[1:] == [topology.siblings[c] for c in core[:1] if c in topology.siblings]


def test_ranks_get_whole_nodes_or_equal_parts_of_one(plan):
    assert cpus_of(plan(EPYC, 4)) == EPYC.nodes
    assert cpus_of(plan(EPYC, 2)) == ["0-31,64-95", "32-63,96-127"]
    assert [{*own.nodes} for own in plan(EPYC, 8)] == [{rank // 2} for rank in range(8)]


def test_ranks_follow_the_sizes_of_the_nodes_that_a_container_has(plan):
    assert cpus_of(plan(XEON, 4, "0-63")) == ["0-15", "16-31", "32-47", "48-63"]
    assert cpus_of(plan(XEON, 2, "0-49")) == ["0-23", "24-47"]


def test_slow_cores_are_mixed_among_the_fast_and_the_slowest_left_out(plan):
    def kinds(own):
        return "".join("E" if core[0] >= 12 else "P" for core in own.threads)

    assert kinds(*plan(HYBRID)) == "PEPPEPEPPE"
    assert [Counter(kinds(own)) for own in plan(HYBRID, 2)] == [{"P": 3, "E": 2}] * 2
    assert kinds(*plan(replace(HYBRID, clocks={"0-11": 4900000, "12-15": 1500000}))) == "P" * 6


def test_threads_are_not_pinned_to_cores_that_may_be_somebody_elses(plan, monkeypatch):
    assert plan(GRAVITON4, cpus="0-3")[0].bound_to is None
    monkeypatch.setenv("HW_PLUGIN_THREADS", "6")
    assert plan(GRAVITON4)[0].bound_to is None
    (own,) = plan(XEON)
    assert (own.bound_to, own.nodes) == ("node", [0, 0, 0, 1, 1, 1])
    assert [cpu_lists.join(cpus) for cpus in own.threads] == [XEON.nodes[n] for n in own.nodes]


@pytest.mark.parametrize("value", ["48,0-1|2-5", " 48, 0 - 1 | 2,3,4-5\r\n"])
def test_vllms_binding_gives_each_listed_cpu_a_thread(plan, monkeypatch, value):
    monkeypatch.setenv(settings.BINDING, value)
    first, second = plan(XEON, 2)
    assert (first.threads, first.nodes, first.bound_to) == ([[0], [1], [48]], [0, 0, 1], "core")
    assert cpus_of([first, second]) == ["0-1,48", "2-5"]


@pytest.mark.parametrize("value", ["nobind", " NoBind", "all"])
def test_nobind_leaves_the_ranks_to_linux(plan, monkeypatch, value):
    monkeypatch.setenv(settings.BINDING, value)
    for own in plan(XEON, 2):
        assert (own.cpus, own.bound_to, len(own.threads)) == (XEON.cpus, None, 48)


def test_reserved_cores_run_no_kernels(plan, monkeypatch):
    monkeypatch.setenv(settings.RESERVED, " 2")
    (own,) = plan(GRAVITON4)
    assert (own.threads, own.bound_to) == ([[cpu] for cpu in range(94)], "core")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (settings.BINDING, "0-3", "for 1 of this host's 2 ranks"),
        (settings.BINDING, "0-3|94-99", "names CPUs 96-99, and this process may use only 0-95"),
        (settings.BINDING, "3-0|4", "'3-0' is not a range"),
        (settings.BINDING, "0-99999999999|4", "is not a range"),
        (settings.BINDING, "0;1", "neither a number nor a range"),
        (settings.BINDING, "0|", "neither a number nor a range"),
        (settings.RESERVED, "48", "leaves none of a rank's 48 cores"),
        (settings.RESERVED, "-1", "a whole number"),
    ],
)
def test_a_bad_binding_is_refused(plan, monkeypatch, name, value, cause):
    monkeypatch.setenv(name, value)
    with pytest.raises(Refusal, match=cause):
        plan(GRAVITON4, 2)


def test_only_the_memory_of_allowed_nodes_counts(tmp_path):
    assert EPYC.host(tmp_path).memory() == Memory(512 * GIB, 256 * GIB)
    confined = EPYC.host(tmp_path, mems="1,3")
    assert confined.memory() == Memory(256 * GIB, 128 * GIB)
    assert confined.forbidden_nodes() == {0, 2}


@pytest.mark.parametrize(
    ("policy", "mems", "nodes"),
    [
        ("bind:1", None, 1),
        ("bind=static|balancing:0-1,3", None, 3),
        ("bind=static:0-1", "1-3", 1),
        *((policy, None, 4) for policy in ("default", "interleave:0-1", "prefer (many):0-1")),
    ],
)
def test_only_the_memory_that_numactl_binds_to_counts(tmp_path, policy, mems, nodes):
    host = EPYC.host(tmp_path, mems)
    (tmp_path / "proc/self/numa_maps").write_text(f"00400000 {policy} file=/bin/python N1=2\n")
    assert host.memory() == Memory(nodes * 128 * GIB, nodes * 64 * GIB)


@pytest.mark.parametrize(
    ("topology", "gib", "last"),
    [
        (XEON, 15, "--data-parallel-size 2."),
        (XEON, 400, "one rank"),
        (XEON, 700, "quantized copy"),
        (EPYC, 15, "--data-parallel-size 4."),
        (GRAVITON4, 15, "one rank"),
        (GRAVITON4, 0.25, "--data-parallel-size 12."),
    ],
)
def test_suggestions(plan, tmp_path, topology, gib, last):
    lines = suggestion.suggest(topology.host(tmp_path), int(gib * GIB), topology.cpus)
    assert last in [line for line in lines if not line.startswith(" ")][-1]


# With a number, it first has the kernel refuse that system call, as a container's seccomp does.
START = """
import ctypes, os, pathlib, struct, sys, torch
from hw_plugin.host.layout import Layout
from hw_plugin.native import ops, pages, threads
if number := int(sys.argv[1]):
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl, program = ctypes.CDLL(None).prctl, struct.pack("HP", 4, ctypes.addressof(code))
    assert prctl(38, 1, 0, 0, 0) == 0 == prctl(22, 2, program, 0, 0)
cpus = sorted(os.sched_getaffinity(0))
threads.start(Layout(frozenset(cpus), [cpus[:1], cpus[-1:]], [0, 1], "core"))
assert not pages.spread(pages.allocate(1 << 20), 4).any()
assert ops.linear(torch.ones(9, 64), ops.pack(torch.ones(512, 64)), 512).eq(64).all()
tasks = pathlib.Path("/proc/self/task").iterdir()
(other,) = (int(task.name) for task in tasks if "hw-k" in (task / "comm").read_text())
print(threads.node_count(), sorted(os.sched_getaffinity(other)), sorted(os.sched_getaffinity(0)))
"""


@pytest.mark.parametrize("forbidden", [False, True])
def test_the_pool_is_pinned_and_python_is_not_unless_the_container_forbids_it(forbidden):
    number = forbidden * {"x86_64": 203, "aarch64": 122}[platform.machine()]
    done = subprocess.run(
        [sys.executable, "-c", START, str(number)], capture_output=True, text=True
    )
    cpus = sorted(os.sched_getaffinity(0))
    expected = f"1 {cpus} {cpus}" if forbidden else f"2 {cpus[-1:]} {cpus}"
    assert done.stdout.splitlines()[-1:] == [expected], done.stderr
    assert ("threads are not pinned" in done.stdout + done.stderr) == forbidden
