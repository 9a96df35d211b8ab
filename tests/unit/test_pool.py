"""The thread pool, and the simulation of it."""

import functools
import os
import random
import subprocess
from pathlib import Path

import pytest
import torch

from hw_plugin.native import library, ops
from tests.kernels.builds import ROOT
from tools.bench.simulation import NANOSECONDS, TASKS_IN_JOB, schedule


@functools.cache
def stress_program(sanitizer):
    program = ROOT / "build" / f"pool_stress-{sanitizer}"
    sources = (
        Path(__file__).with_name("pool_stress.cpp"),
        *(ROOT / f"kernels/{name}.cpp" for name in ("pool", "streams")),
    )
    flags = "-std=c++17", "-O1", "-g", "-pthread", f"-fsanitize={sanitizer}", f"-I{ROOT}/kernels"
    subprocess.run(["g++", *flags, *sources, "-o", program], check=True)
    return program


@pytest.fixture(autouse=True)
def _restore():
    yield
    library.configure(threads=1)
    library.configure()


# Two threads spin, and more threads than CPUs sleep.
@pytest.mark.parametrize("threads", [2, 3, 64, 192])
@pytest.mark.parametrize("sanitizer", ["address", pytest.param("thread", marks=pytest.mark.full)])
def test_every_task_runs_once(sanitizer, threads):
    command = [stress_program(sanitizer), str(threads), str(900 + 20000 // threads)]
    if sanitizer == "thread":  # GCC 12's cannot run under the wider randomisation of Linux 6.6.
        command = ["setarch", "--addr-no-randomize", *command]
    subprocess.run(command, check=True, timeout=600)


def wakings():
    """How often each of the pool's threads has gone to sleep."""
    tasks = [t for t in Path("/proc/self/task").iterdir() if "hw-k" in (t / "comm").read_text()]
    lines = {task.name: (task / "status").read_text().splitlines() for task in tasks}
    return {name: int(own[-2].split()[1]) for name, own in lines.items()}


def test_a_small_job_wakes_only_the_threads_that_it_can_use():
    threads = len(os.sched_getaffinity(0)) + 40
    library.configure(threads=threads)
    library.call("touch_pages", torch.empty(1, 1, dtype=torch.uint8))  # Every thread has started.
    x, before = torch.randn(3, 4096), wakings()
    for _ in range(3000):
        ops.rms_norm(x, None, 1e-5)
    busy = [name for name, count in wakings().items() if count > before[name] + 5]
    assert len(before) == threads - 1
    assert 1 <= len(busy) <= 2


def job(times):
    return [[0, len(times), time] for time in times]


def test_the_schedule_of_known_jobs():
    def time(rows, threads):
        return int(schedule(torch.tensor(rows), threads).sum())

    assert time(job([10] * 32), 48) == time(job([10] * 32), 32) == 10
    assert time(job([10] * 32), 31) == 20
    assert time([[0, 0, 7], *job([10] * 4), [0, 0, 5], *job([1, 2])], 2) == 7 + 20 + 5 + 2
    assert time(job([100, 1, 1, 1, 1, 1, 1, 1]), 2) == 100  # The second thread steals.
    with pytest.raises(library.KernelError, match="ends within a job"):
        time(job([1, 2, 3])[:2], 2)


def test_a_schedule_is_never_better_than_is_possible_nor_worse_than_with_no_stealing():
    rng = random.Random(0)
    for _ in range(200):
        threads, times = rng.randint(1, 200), rng.choices(range(1, 99), k=rng.randint(2, 900))
        found = int(schedule(torch.tensor(job(times)), threads).sum())
        share = -(-len(times) // threads)
        assert max(sum(times) / threads, *times) <= found <= (share + 1) * max(times)


def tasks_of(work, threads):
    """The size of each job, when cut for this many threads."""
    log, used = torch.zeros(1 << 14, 3, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    library.call("start_recording", log, used, threads)
    try:
        result = work()
    finally:
        library.call("stop_recording")
    assert torch.equal(result, work())
    assert log[: int(used), NANOSECONDS].sum() > 0
    return log[:, TASKS_IN_JOB].unique().tolist()


@pytest.mark.parametrize("rows", [1, 4, 16, 200])
def test_a_product_of_2048_outputs_has_work_for_128_threads(rows):
    weight, x = ops.pack(torch.randn(2048, 512)), torch.randn(rows, 512)
    assert max(tasks_of(lambda: ops.linear(x, weight, 2048), 128)) >= 128
