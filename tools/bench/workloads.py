"""The rows of the benchmark."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Workload:
    label: str
    requests: int
    prompt: int
    decode: int  # Tokens timed after each prompt. With 0, the prompt itself is timed.
    sampled: bool = False  # Temperature 0.8 and top-p 0.95, as against greedy.

    def curve(self) -> str:
        """Returns the workload's label without its prompt length."""
        requests = f"{self.requests} request{'s' * (self.requests > 1)}"
        return f"{'top-p' if self.sampled else 'decode'}, {requests}" if self.decode else "prefill"


class Rates(NamedTuple):
    """The prefill and decode rates, in tokens a second."""

    prefill: float
    decode: float

    def of(self, work: Workload) -> float:
        return self.decode if work.decode else self.prefill


Peer = Callable[[Workload], Rates]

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
    """Yields the named workloads, once for each prompt length in `depths` if that is given."""
    for work in (WORKLOADS[name] for name in names):
        if not depths:
            yield work
        for depth in depths or ():
            label = f"{work.curve()} {'at' if work.decode else 'of'} {depth:,}"
            yield replace(work, label=label, prompt=depth)


def sharing_runs(peer: Peer, works: Sequence[Workload]) -> Callable[[Workload], float]:
    """Returns a rate function that times a prefill and its decode in one run, to save minutes."""
    decodes = {w.prompt: w for w in works if w.decode and w.requests == 1 and not w.sampled}
    prefills = {w.prompt: w for w in works if not w.decode}
    unread: dict[Workload, float] = {}

    def rate(work: Workload) -> float:
        pair = prefills.get(work.prompt), decodes.get(work.prompt)
        if not (pair[0] and pair[1] and work in pair):
            return peer(work).of(work)
        if work not in unread:
            unread[pair[0]], unread[pair[1]] = peer(pair[1])
        return unread.pop(work)

    return rate
