"""Prefill and decode rates, beside llama.cpp's and the machine's limit."""

import argparse
from dataclasses import replace
from typing import Any

import hijacks
from hw_plugin import Refusal
from hw_plugin.native.machine import Limits, operand_type

from .llama_cpp import LlamaCpp
from .offline import Offline
from .report import OURS, Result, rounds
from .workloads import WORKLOADS, Workload


def limit(work: Workload, hfu: Any, read_rate: float, peak: float) -> float:
    """Tokens a second, if the arithmetic, or the reading, were all there was."""
    phase = hfu["decode" if work.decode else "prefill"]
    tokens = work.requests * (work.decode or work.prompt)
    return tokens / max(phase["flops"] / peak, phase["bytes"] / read_rate)


def look_inside(ours: Offline, work: Workload, result: Result) -> Any:
    """One more run, with prefill and decode kept apart, as the engine's own utilities see it."""
    engine = ours.utilities
    engine.init_metric(use_unchunk_sched=True, min_prefill_batch=work.requests)
    ours.rate(work)
    hfu = engine.get_hfu_info(work.requests, work.prompt, work.decode + 1)
    engine.init_metric()
    prefill, decode = hfu["prefill"], hfu["decode"]
    phase, memory = decode if work.decode else prefill, engine.get_memory_usage()
    figures = {
        "first token, ms": (prefill["measured_s"], 1e3),
        "each token after, ms": (decode["measured_s"], 1e3 / max(work.decode, 1)),
        "HFU, %": (phase["hfu"], 100),
        "bandwidth, %": (phase["bandwidth_utilization"], 100),
        "weights, MB": (memory["weights_bytes"], 1e-6),
        "KV cache, MB": (memory["kv_cache_bytes"], 1e-6),
        "peak, MB": (memory["peak_bytes"], 1e-6),
    }
    result.details[work.label] = {name: x and x * scale for name, (x, scale) in figures.items()}
    return hfu


def need_utilities() -> None:
    utilities = hijacks.declared()["engine_utilities"]
    if not utilities.switched_on():
        raise Refusal(f"This suite needs the engine utilities. Set {utilities.toggle}=1.")


def measure(arguments: argparse.Namespace) -> Result:
    need_utilities()
    peer = None
    if arguments.llama_cpp or arguments.gguf:
        peer = LlamaCpp(arguments.llama_cpp, arguments.gguf)
    ours = Offline(arguments.model, arguments.dtype, quantization=arguments.quantization)
    works = {WORKLOADS[name].label: WORKLOADS[name] for name in arguments.rows}
    for work in works.values():
        ours.check(work)
    limits, result = Limits(), Result()
    hfu = {label: look_inside(ours, works[label], result) for _, label in rounds(1, works)}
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
                machine = (
                    limits.read_rate(),
                    limits.arithmetic_peak(operand_type(ours.llm.model_config)),
                )
        result.add_limits(*machine)
        result.add(label, "tok/s", "limit", limit(work, hfu[label], *machine))
    return result
