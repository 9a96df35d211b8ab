"""Prefill and decode rates, beside llama.cpp's and the machine's limit."""

import argparse
from dataclasses import replace

from hw_plugin.machine import Limits

from .llama_cpp import LlamaCpp
from .offline import Offline
from .report import OURS, Result, rounds
from .workloads import WORKLOADS, Workload


def _limit(work: Workload, cost: dict[str, int], read_rate: float, peak: float) -> float:
    """Tokens a second, if the matrix products' arithmetic, or the reading, were all there was."""
    if not work.decode:
        return peak / cost["layer_flops"]
    context = work.prompt + work.decode / 2
    reading = cost["weight_bytes"] + work.requests * context * cost["kv_bytes"]
    arithmetic = work.requests * (cost["layer_flops"] + cost["head_flops"])
    return work.requests / max(reading / read_rate, arithmetic / peak)


def measure(arguments: argparse.Namespace) -> Result:
    peer = None
    if arguments.llama_cpp or arguments.gguf:
        peer = LlamaCpp(arguments.llama_cpp, arguments.gguf)
    ours = Offline(arguments.model, arguments.dtype)
    works = {WORKLOADS[name].label: WORKLOADS[name] for name in arguments.rows}
    for work in works.values():
        ours.check(work)
    (cost,) = ours.llm.collective_rpc("token_cost")
    limits, result = Limits(), Result()
    for number, label in rounds(arguments.rounds, works):
        work = works[label]
        runs = [(OURS, ours.rate, work)]
        if work.sampled:
            runs.append(("greedy", ours.rate, replace(work, sampled=False)))
        elif peer:
            runs.append(("llama.cpp", peer.rate, work))
        # Each goes first in turn. The limits are taken right after our own run.
        for name, rate, what in reversed(runs) if number % 2 else runs:
            result.add(label, "tok/s", name, rate(what))
            if name == OURS:
                machine = limits.read_rate(), limits.arithmetic_peak(ours.llm.model_config.dtype)
        result.add_limits(*machine)
        result.add(label, "tok/s", "limit", _limit(work, cost, *machine))
    return result
