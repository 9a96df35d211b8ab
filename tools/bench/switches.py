"""What each hijack gains or costs in decoding.

The hijacks go on and off inside one engine, every few steps. Two engines would differ by more
than any hijack does, in where their memory lies and in when they ran.
"""

import argparse
import os
from dataclasses import replace
from statistics import median

import hijacks

from .offline import Offline
from .report import OURS, Result, rounds
from .workloads import WORKLOADS

_GROUPS = (("multi_step",), ("block_tables",), ("engine_utilities", "scheduler_profile"))
_TURNS = 20


def measure(arguments: argparse.Namespace) -> Result:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    ours, result = Offline(arguments.model, arguments.dtype), Result()
    work = replace(WORKLOADS["decode"], prompt=16, decode=24)
    groups = {" + ".join(names): names for names in _GROUPS}
    for _, label in rounds(arguments.rounds, groups):
        rates: dict[str, list[float]] = {OURS: [], "off": []}
        for turn in range(2 * _TURNS):
            side = OURS if turn % 4 in (0, 3) else "off"
            for name in groups[label] if side == "off" else ():
                hijacks.declared()[name].undo()
            rates[side].append(ours.rate(work))
            hijacks.install()
        for side, values in rates.items():
            result.add(label, "tok/s", side, median(values))
    return result
