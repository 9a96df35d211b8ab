"""Show what the plugin would do here, any slow path in use, and how a model would run."""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata

import hijacks
from hw_plugin import Refusal
from hw_plugin.config import cpu_lists
from hw_plugin.host import Host, claims, layout
from hw_plugin.startup import activation

from . import suggestion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a model, to learn whether and how it would run")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="as for `vllm serve`")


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
    promised = claims.unused("")
    memory = host.memory(promised)
    yield "memory", f"{memory.free / 2**30:.1f} GiB free of {memory.total / 2**30:.1f} GiB"
    for pid, size in promised.items():
        yield "", f"not counting {size / 2**30:.1f} GiB that process {pid}'s KV cache may yet take"


def _slow_paths() -> list[str]:
    from hw_plugin.config import slow_paths
    from hw_plugin.native import library, machine

    library.configure(threads=1)
    found = machine.slow_paths()
    for pid, messages in slow_paths.of_running_engines().items():
        found += [f"Process {pid}: {message}" for message in messages if message not in found]
    return found


def _show(label: str, text: str) -> None:
    print(f"{label:<17}{text}")


def _forecast(model: str, flags: list[str]) -> int:
    from hw_plugin.worker import summary

    from . import forecast, rehearsal

    try:
        if not activation.decide().active:
            raise Refusal("The plugin is not active here.")
        config = forecast.configure(os.path.expanduser(model), flags)
        size, lines = forecast.of(config)
        rehearsal.check(config)
    except Refusal as refusal:
        _show("model", f"will not run: {refusal}")
        return 1
    kind = config.model_config.architecture
    _show("model", f"{kind} will run, as far as can be told without its weights")
    for label, text in (*summary.parsers(config).items(), *lines):
        _show(label, text)
    for index, line in enumerate(suggestion.suggest(Host(), size) if size else ()):
        _show("" if index else "suggestion", line)
    return 0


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
    return _forecast(arguments.model.strip(), arguments.flags) if arguments.model else 0
