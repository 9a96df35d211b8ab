"""Speed on 1 to all of the machine's threads, against the limit on as many."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from vllm import LLM

from hw_plugin.host import Host, layout
from hw_plugin.native import threads
from hw_plugin.native.machine import Limits, operand_type

from . import generate, shapes, simulation
from .offline import Offline
from .report import OURS, Result, rounds
from .workloads import WORKLOADS, Workload


def _sweep(ours: Offline, works: list[Workload], most: int, repeats: int) -> Result:
    for work in works:
        ours.check(work)
    limits, result = Limits(), Result()
    hfu = {work: generate.look_inside(ours, work, Result()) for work in works}
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    rows = {f"{w.label}, {n} thread{'s' * (n > 1)}": (w, n) for w in works for n in counts}
    for _, label in rounds(repeats, rows):
        work, count = rows[label]
        # The threads are spread evenly over the memory nodes, so the weights stay well placed.
        threads.start(layout.plan(Host(), threads=count))
        result.add(label, "tok/s", OURS, ours.rate(work))
        machine = limits.read_rate(), limits.arithmetic_peak(operand_type(ours.llm.model_config))
        result.add(label, "tok/s", "limit", generate.limit(work, hfu[work], *machine))
        result.rows[label].scale = work.label
    return result


def measure(arguments: argparse.Namespace) -> Result:
    # The engine must use this process's threads, which are the ones that we change and record.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    works, most = [WORKLOADS[name] for name in arguments.rows], len(layout.plan(Host()).threads)
    with tempfile.TemporaryDirectory() as folder:
        model, options = arguments.model, dict[str, Any](quantization=arguments.quantization)
        if arguments.shapes:
            model, options = folder, options | shapes.engine_options(arguments.shapes, Path(folder))
        if not arguments.simulate:
            generate.need_utilities()
            return _sweep(Offline(model, arguments.dtype, **options), works, most, arguments.rounds)
        llm = LLM(model, dtype=arguments.dtype, enable_prefix_caching=True, **options)
        return simulation.measure(llm, works, arguments.simulate, most, arguments.rounds)
