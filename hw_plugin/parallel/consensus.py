"""Lets tensor-parallel ranks act alike on what only some of them have seen."""

from typing import TypeVar

import torch
from vllm.distributed import get_tp_group

Name = TypeVar("Name")


def on_any_rank(flags: dict[Name, bool]) -> list[Name]:
    """Those that are true on some rank. Every rank gives the same names, in the same order."""
    # Floats go through shared memory, which is quick enough for every step.
    counts = torch.tensor([*flags.values()], dtype=torch.float32)
    if flags:
        counts = get_tp_group().all_reduce(counts)
    return [name for name, count in zip(flags, counts.tolist(), strict=True) if count]
