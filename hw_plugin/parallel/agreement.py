"""Lets tensor-parallel ranks act alike on what only some of them have seen."""

import torch
from vllm.distributed import get_tp_group


def on_any_rank(flags: dict[str, bool]) -> list[str]:
    """Those that are true on some rank. Every rank gives the same names, in the same order."""
    group, merged = get_tp_group(), torch.tensor([*flags.values()], dtype=torch.int32)
    if group.world_size > 1 and flags:
        torch.distributed.all_reduce(merged, group=group.cpu_group)
    return [name for name, count in zip(flags, merged.tolist(), strict=True) if count]
