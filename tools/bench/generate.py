"""Prefill and decode rates, beside the peers' and the machine's limit."""

import argparse
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import hijacks
from hw_plugin import Refusal
from hw_plugin.config.model import EIGHT_BITS
from hw_plugin.native.machine import Limits, operand_type

from . import vllm_cpu, workloads
from .harness import OURS, Result
from .llama_cpp import LlamaCpp
from .offline import Offline
from .workloads import WARM_UP, Peer, Workload

_machine = cache(Limits)
# That run takes a prompt in one step, which for a longer one would be unlike any real step.
_LONGEST_LOOKED_INTO = 4096


def limit(ours: Offline, work: Workload, hfu: Any, result: Result) -> float:
    """Returns the roofline in tokens a second, set by peak arithmetic or memory bandwidth."""
    read_rate = _machine().read_rate()
    peak = _machine().arithmetic_peak(operand_type(ours.llm.model_config))
    result.add_limits(read_rate, peak)
    phase = hfu["decode" if work.decode else "prefill"]
    tokens = work.requests * (work.decode or work.prompt)
    return tokens / max(phase["flops"] / peak, phase["bytes"] / read_rate)


def look_inside(ours: Offline, work: Workload, result: Result) -> Any:
    """Returns a workload's HFU info, from an extra run that keeps prefill and decode apart."""
    engine = ours.utilities
    if work.prompt > _LONGEST_LOOKED_INTO:
        return engine.get_hfu_info(work.requests, work.prompt, work.decode + 1)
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


def _ours(arguments: argparse.Namespace) -> Offline:
    options = {"quantization": arguments.quantization, "kv_cache_dtype": arguments.kv_cache_dtype}
    return Offline(arguments.model, arguments.dtype, **options)


def _with_variable(arguments: argparse.Namespace, name: str, value: str) -> Offline:
    # A forked engine would keep the hijacks and settings that this process has already read.
    os.environ.update({name: value, "VLLM_WORKER_MULTIPROC_METHOD": "spawn"})
    return _ours(arguments)


def _works(arguments: argparse.Namespace) -> list[Workload]:
    return [*workloads.chosen(arguments.rows, arguments.depth)]


def _peers(arguments: argparse.Namespace, stack: ExitStack) -> dict[str, Peer]:
    peers: dict[str, Peer] = {}
    eight_bits = arguments.kv_cache_dtype in EIGHT_BITS
    flags = ("-ctk", "q8_0", "-ctv", "q8_0") if eight_bits else ()
    if arguments.llama_cpp or (arguments.gguf and not arguments.ik_llama_cpp):
        original = LlamaCpp(arguments.llama_cpp, arguments.gguf)
        peers["llama.cpp"] = lambda work: original.rates(work, *flags)
    if arguments.ik_llama_cpp:
        fork = LlamaCpp(arguments.ik_llama_cpp, arguments.gguf, flag="--ik-llama-cpp")
        # Whether repacking the weights pays depends on the row, the model and the processor.
        peers["ik_llama.cpp"] = lambda work: fork.rates(work, *flags)
        peers["ik_llama.cpp -rtr"] = lambda work: fork.rates(work, *flags, "-rtr")
    if arguments.vllm_cpu:
        options = {
            "model": arguments.model,
            "dtype": arguments.dtype,
            "kv_cache_dtype": "fp8" if eight_bits else "auto",
            "enable_prefix_caching": False,
            "max_model_len": 1 + max(w.prompt + w.decode for w in (*_works(arguments), WARM_UP)),
        }
        peers["vllm-cpu"] = stack.enter_context(vllm_cpu.running(arguments.vllm_cpu, **options))
    return peers


def _race(arguments: argparse.Namespace, peers: dict[str, Peer]) -> Result:
    ours = _ours(arguments)
    works = {work.label: work for work in _works(arguments)}
    for work in works.values():
        ours.check(work)
    result, rows = Result(peers=[*peers]), {}
    engines: dict[str, Peer] = {OURS: ours.rates}
    if arguments.against:
        engines["=".join(arguments.against)] = _with_variable(arguments, *arguments.against).rates
    sides = {
        name: workloads.sharing_runs(peer, [*works.values()])
        for name, peer in (engines | peers).items()
    }
    for label, work in works.items():
        hfu = look_inside(ours, work, result)
        runs = {name: partial(sides[name], work) for name in (engines if work.sampled else sides)}
        rows[label] = {OURS: runs[OURS], "limit": partial(limit, ours, work, hfu, result)} | runs
        if work.sampled:
            rows[label]["greedy"] = partial(ours.rate, replace(work, sampled=False))
    result.race(arguments.rounds, "tok/s", rows)
    if len({*(arguments.depth or ())}) > 1:
        for label, work in works.items():
            result.rows[label].point = work.curve(), work.prompt
    return result


def measure(arguments: argparse.Namespace) -> Result:
    need_utilities()
    with ExitStack() as stack:
        return _race(arguments, _peers(arguments, stack))
