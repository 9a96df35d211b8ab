"""Speed on 1 to all of the machine's threads, against the limit on as many."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

from vllm import LLM

from hw_plugin.host import Host, layout
from hw_plugin.native import threads

from . import generate, shapes, simulation, workloads
from .harness import OURS, Result, turns
from .offline import Offline
from .workloads import Workload


def _sweep(ours: Offline, works: list[Workload], most: int, repeats: int) -> Result:
    for work in works:
        ours.check(work)
    result, hfu = Result(), {work: generate.look_inside(ours, work, Result()) for work in works}
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    cases = {f"{w.label}, {n} thread{'s' * (n > 1)}": (w, n) for w in works for n in counts}
    rows = {label: {OURS: case, "limit": case} for label, case in cases.items()}
    for label, name, (work, count) in turns(repeats, rows):
        # The threads are spread evenly over the memory nodes, so the weights stay well placed.
        threads.start(layout.plan(Host(), threads=count))
        rate = ours.rate(work) if name == OURS else generate.limit(ours, work, hfu[work], Result())
        result.add(label, "tok/s", name, rate)
        result.rows[label].scale = work.label
    return result


def measure(arguments: argparse.Namespace) -> Result:
    # The engine must use this process's threads, which are the ones that we change and record.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    works = [*workloads.chosen(arguments.rows, arguments.depth)]
    most = len(layout.plan(Host()).threads)
    with tempfile.TemporaryDirectory() as folder:
        model, options = arguments.model, dict[str, Any](quantization=arguments.quantization)
        if arguments.shapes:
            model, options = folder, options | shapes.engine_options(arguments.shapes, Path(folder))
        if not arguments.simulate:
            generate.need_utilities()
            return _sweep(Offline(model, arguments.dtype, **options), works, most, arguments.rounds)
        llm = LLM(model, dtype=arguments.dtype, enable_prefix_caching=True, **options)
        return simulation.measure(llm, works, arguments.simulate, most, arguments.rounds)
