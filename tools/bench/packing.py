"""Prefill and decode rates with bfloat16 weights packed into 12 bits, against plain."""

import argparse
import os

from .offline import Offline
from .report import OURS, Result, rounds
from .workloads import WORKLOADS


def measure(arguments: argparse.Namespace) -> Result:
    engines, result = {}, Result()
    for name, mode in ((OURS, "on"), ("plain", "off")):
        os.environ["HW_PLUGIN_PACK_BF16"] = mode
        engines[name] = Offline(arguments.model, arguments.dtype)
        weights = engines[name].utilities.get_memory_usage()["weights_bytes"]
        result.add("weights", "MB", name, weights / 1e6)
    works = {WORKLOADS[name].label: WORKLOADS[name] for name in arguments.rows}
    for number, label in rounds(arguments.rounds, works):
        engines[OURS].check(works[label])
        for name in reversed(engines) if number % 2 else engines:
            result.add(label, "tok/s", name, engines[name].rate(works[label]))
    return result
