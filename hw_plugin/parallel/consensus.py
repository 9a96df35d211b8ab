"""Lets an engine's ranks act alike on what only some of them have seen."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
from vllm.distributed import get_pp_group, get_tp_group

Name = TypeVar("Name")

# How long a rank waits to learn that the others have met the same exception.
AGREEMENT_TIMEOUT = timedelta(seconds=10)


def on_any_rank(flags: dict[Name, bool]) -> list[Name]:
    """Returns the names flagged on any rank. All ranks must pass the same names, in one order."""
    # Floats go through shared memory, which is quick enough for every step.
    counts = torch.tensor([*flags.values()], dtype=torch.float32)
    if flags:
        counts = get_tp_group().all_reduce(counts)
    return [name for name, count in zip(flags, counts.tolist(), strict=True) if count]


def first_of_any_rank(message: str | None) -> str | None:
    """Returns the first message of any tensor or pipeline rank. It is too slow for a step."""
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            messages: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(messages, message, group.cpu_group)
            message = next(filter(None, messages), None)
    return message


def raise_unless_on_every_rank(error: Exception) -> None:
    """Raises `error`, to end the engine, unless every tensor-parallel rank has failed too.

    If only this rank has raised, the others are waiting in a collective.
    """
    if get_tp_group().world_size > 1:
        try:
            # Not monitored_barrier, whose time limit binds only the first rank.
            barrier: Any = torch.distributed.barrier(get_tp_group().cpu_group, async_op=True)
            barrier.wait(AGREEMENT_TIMEOUT)
        except RuntimeError:
            raise error from None
