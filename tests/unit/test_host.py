"""Against copies of the kernel's files, as containers and hosts lay them out."""

import pytest

from hw_plugin.host import Host, Memory

GIB = 1 << 30
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 24 0:27 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 24 0:28 {0} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "33 24 0:29 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
)
CPUS = set(range(16))


@pytest.fixture
def host(tmp_path, monkeypatch):
    """16 CPUs on 8 cores, with 48 of 64 GiB available."""
    monkeypatch.delenv("HW_PLUGIN_THREADS", raising=False)

    def make(files):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files |= {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in CPUS}
        files["proc/meminfo"] = f"MemTotal: {64 << 20} kB\nMemAvailable: {48 << 20} kB"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return Host(tmp_path)

    return make


def v2(**files):
    files = {f"sys/fs/cgroup/{k.replace('__', '/').replace('_', '.')}": v for k, v in files.items()}
    return {"proc/self/cgroup": "0::/pod/box", "proc/self/mountinfo": V2.strip()} | files


def test_threads_follow_physical_cores_and_the_affinity_mask(host):
    assert host({}).threads(CPUS) == 8
    assert host({}).threads({0, 1, 8, 9, 10}) == 3


@pytest.mark.parametrize(
    ("pod", "box", "threads"),
    [
        ("max", "max", 8),
        ("max", 350000, 3),
        (200000, 400000, 2),
        ("max", 50000, 1),
        (9**9, "max", 8),
    ],
)
def test_threads_follow_the_lowest_v2_quota(host, pod, box, threads):
    files = v2(pod__cpu_max=f"{pod} 100000", pod__box__cpu_max=f"{box} 100000")
    assert host(files).threads(CPUS) == threads


@pytest.mark.parametrize(("mounted", "folder"), [("/", "docker/abc/"), ("/docker/abc", "")])
def test_v1_limits_seen_from_the_host_and_from_the_container(host, mounted, folder):
    cpu, memory = f"sys/fs/cgroup/cpu,cpuacct/{folder}", f"sys/fs/cgroup/memory/{folder}"
    files = {
        "proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/",
        "proc/self/mountinfo": V1.format(mounted).strip(),
        cpu + "cpu.cfs_quota_us": 400000,
        cpu + "cpu.cfs_period_us": 100000,
        memory + "memory.limit_in_bytes": 8 * GIB,
        memory + "memory.usage_in_bytes": 5 * GIB,
        memory + "memory.stat": f"inactive_file 1\ntotal_inactive_file {2 * GIB}",
    }
    assert host(files).threads(CPUS) == 4
    assert host(files).memory() == Memory(8 * GIB, 5 * GIB)
    files |= {cpu + "cpu.cfs_quota_us": -1, memory + "memory.limit_in_bytes": 2**63 - 4096}
    assert host(files).threads(CPUS) == 8
    assert host(files).memory() == Memory(64 * GIB, 48 * GIB)


def test_a_v2_parent_that_is_nearly_full_limits_its_child(host):
    files = v2(
        pod__memory_max=16 * GIB,
        pod__memory_current=15 * GIB,
        pod__memory_stat=f"active_file {GIB}\ninactive_file {GIB}",
        pod__box__memory_max=8 * GIB,
        pod__box__memory_high="max",
        pod__box__memory_current=GIB,
    )
    assert host(files).memory() == Memory(8 * GIB, 3 * GIB)


def test_promised_memory_counts_against_the_host_and_its_own_cgroup(host):
    files = v2(pod__memory_max=16 * GIB, pod__memory_current=GIB, pod__box__cgroup_procs="7\n8")
    assert host(files).memory({7: 2 * GIB, 9: 4 * GIB}) == Memory(16 * GIB, 13 * GIB)
    assert host(files).memory({9: 40 * GIB}) == Memory(16 * GIB, 8 * GIB)


def test_the_variable_overrides_everything(host, monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_THREADS", " 12\r\n")
    assert host(v2(pod__cpu_max="100000 100000")).threads(CPUS) == 12
