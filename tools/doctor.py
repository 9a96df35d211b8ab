"""Show what the plugin would do on this machine, and any slow path in use."""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata

import hijacks
from hw_plugin import Refusal
from hw_plugin.config import activation, cpu_lists
from hw_plugin.host import Host, layout

from . import suggestion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a model to suggest a number of ranks for")


def _machine() -> Iterator[tuple[str, str]]:
    from hw_plugin.native import library

    host = Host()
    yield "processor", host.processor()
    yield "instruction set", f"{library.chosen_isa()} (runs {', '.join(library.supported_isas())})"
    for isa, verdict in library.verdicts().items():
        yield "", f"{isa} {verdict}"
    quota = host.cpu_quota()
    limits = (
        f"{len(host.cores())} physical cores, {len(os.sched_getaffinity(0))} CPUs in the affinity "
        f"mask, {'no CPU quota' if quota is None else f'a quota of {quota:g} CPUs'}"
    )
    own = layout.plan(host)
    yield "threads", f"{len(own.threads)} ({limits})"
    yield "layout", str(own)
    for cores in host.numa_nodes():
        node, cpus = host.node_of(cores[0][0]), cpu_lists.join(set().union(*cores))
        size = host.node_memory(node).total or host.memory().total
        yield f"NUMA node {node}", f"{len(cores)} cores (CPUs {cpus}), {size / 2**30:.1f} GiB"
    memory = host.memory()
    yield "memory", f"{memory.free / 2**30:.1f} GiB free of {memory.total / 2**30:.1f} GiB"


def _slow_paths() -> list[str]:
    from hw_plugin.config import slow_paths
    from hw_plugin.native import machine

    found = machine.slow_paths()
    for pid, messages in slow_paths.of_running_engines().items():
        found += [f"Process {pid}: {message}" for message in messages if message not in found]
    return found


def _show(label: str, text: str) -> None:
    print(f"{label:<17}{text}")


def run(arguments: argparse.Namespace) -> int:
    for package in ("vllm-hw-plugin", "vllm", "torch", "wrapt"):
        _show(package, metadata.version(package))
    _show("python", platform.python_version())
    try:
        decision = activation.decide()
        if decision.active:
            hijacks.declared().check_switches()
        machine = list(_machine())
    except Refusal as refusal:
        _show("platform", f"refused: {refusal}")
        return 1
    _show("platform", f"{'active' if decision.active else 'not active'}: {decision.reason}")
    for label, text in machine:
        _show(label, text)
    if decision.active:
        off = [hijack.name for hijack in hijacks.declared() if not hijack.switched_on()]
        _show("hijacks off", ", ".join(off) or "none")
    for index, message in enumerate(_slow_paths() or ["none"]):
        _show("" if index else "slow paths", message)
    if arguments.model:
        size = suggestion.weight_bytes(arguments.model.strip())
        _show("model", f"{size / 2**30:.2f} GiB of weights")
        for index, line in enumerate(suggestion.suggest(Host(), size)):
            _show("" if index else "suggestion", line)
    return 0
