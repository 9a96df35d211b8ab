"""The rows of the benchmark."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    label: str
    requests: int
    prompt: int
    decode: int  # Tokens timed after each prompt. With 0, the prompt itself is timed.
    sampled: bool = False  # Temperature 0.8 and top-p 0.95, as against greedy.


# Gives a workload's tokens a second.
Peer = Callable[[Workload], float]

_ONE = Workload("decode, 1 request", 1, 128, 128)
_MANY = Workload("decode, 16 requests", 16, 128, 64)

WORKLOADS = {
    "prefill": Workload("prefill of 512", 1, 512, 0),
    "decode": _ONE,
    "decode16": _MANY,
    "long": Workload("decode at 4,096", 1, 4096, 64),
    "long8": Workload("decode, 8 requests at 3,072", 8, 3072, 96),
    "sampled": replace(_ONE, label="top-p, 1 request", sampled=True),
    "sampled16": replace(_MANY, label="top-p, 16 requests", sampled=True),
}
DEFAULT_WORKLOADS = ("prefill", "decode", "decode16")
WARM_UP = Workload("warm-up", 2, 32, 8)


def chosen(names: Sequence[str], depths: Sequence[int] | None) -> Iterator[Workload]:
    """With `depths`, each row is run on prompts of each of those lengths."""
    for work in (WORKLOADS[name] for name in names):
        if not depths:
            yield work
        for depth in depths or ():
            requests = f"{work.requests} request{'s' * (work.requests > 1)}"
            decode = f"{'top-p' if work.sampled else 'decode'}, {requests} at {depth:,}"
            yield replace(
                work, label=decode if work.decode else f"prefill of {depth:,}", prompt=depth
            )
