"""Measures the machine's limits, on the threads and the instruction set that the kernels use."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from hw_plugin.config import cpu_lists, settings
from hw_plugin.config.model import dtype_of
from hw_plugin.host import Host
from hw_plugin.native import library, pages

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def operand_type(model_config: ModelConfig) -> torch.dtype:
    """Returns the type of the operands of a model's matrix products."""
    return torch.uint8 if model_config.quantization else dtype_of(model_config)


class Limits:
    """Measures memory bandwidth and peak FLOPs. It holds up to 1 GiB for as long as it lives."""

    def __init__(self) -> None:
        # Well beyond any last-level cache.
        size = min(1 << 30, Host().memory().free // 4) // 4 * 4
        self._words = pages.spread(pages.allocate(size)).view(torch.int32).fill_(1)
        self._result = torch.zeros(1, dtype=torch.int64)

    def read_rate(self) -> float:
        """Returns the bytes read per second, at the fastest number of streams per thread."""
        return self._words.nbytes / min(
            seconds(library.call, "read_memory", self._result, self._words, streams)
            for streams in (1, 2, 4, 8)
        )

    def arithmetic_peak(self, dtype: torch.dtype) -> float:
        """Returns the FLOPs per second of the instruction that multiplies weights of `dtype`."""
        like = torch.empty(1, dtype=dtype)
        elapsed = min(
            seconds(library.call, "multiply_add", self._result, like, 1_000_000) for _ in range(3)
        )
        return int(self._result) / elapsed


def slow_paths() -> list[str]:
    """Returns the slow paths that any engine started here, with this environment, would be on."""
    found, host = [], Host()
    cap, best = library.candidate_isas()[0], library.supported_isas()[0]
    if cap != best:
        found.append(f"HW_PLUGIN_ISA caps the kernels at {cap}; this processor runs {best}.")
    elif best == "portable":
        found.append("This processor has neither AVX2 nor NEON, so the portable kernels run.")
    elif best != "amx" and host.has_flag("amx_bf16"):
        found.append(
            "This processor has AMX, and the system does not let us use it. "
            "It needs Linux 5.16 or later, and a container that allows arch_prctl."
        )
    found += [
        f"The {isa} kernels were {verdict}. Please report it, with `hw-plugin doctor`'s output."
        for isa, verdict in library.verdicts().items()
        if verdict.fault
    ]
    library.call("decodes_on_tiles", on_tiles := torch.zeros(1, dtype=torch.int64))
    if on_tiles:
        found.append(
            "This processor's AMX does not sum in the documented order, so it has to take single "
            "requests too. HW_PLUGIN_ISA=avx512_bf16 decodes faster, and reads prompts more slowly."
        )
    if remote := host.forbidden_nodes() & set(map(host.node_of, os.sched_getaffinity(0))):
        found.append(
            f"The cores of NUMA node {cpu_lists.join(remote)} may not use their own memory. "
            "Add that node to the container's cpuset.mems or to numactl's --membind, or take its "
            "cores out of cpuset.cpus or --cpunodebind."
        )
    if not host.huge_pages():
        found.append(
            "Transparent huge pages are off, which slows decoding. "
            "Write `madvise` to /sys/kernel/mm/transparent_hugepage/enabled."
        )
    threads, cpus = settings.threads(), len(os.sched_getaffinity(0))
    if threads and threads > cpus:
        found.append(f"HW_PLUGIN_THREADS={threads} is more than the {cpus} CPUs available.")
    return found
