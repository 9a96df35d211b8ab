"""Linux's way to write a set of CPUs or of memory nodes: 0-3,8,10-11."""

import itertools
import re
from collections.abc import Iterable

MAX_CPUS = 8192  # The most that Linux is built for.


def parse(text: str) -> list[int]:
    """Returns the numbers in a list such as 0-3,8, in the order given, or raises ValueError."""
    numbers: list[int] = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", item)):
            raise ValueError(f"{item.strip()!r} is neither a number nor a range")
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last < MAX_CPUS:
            raise ValueError(f"{item.strip()!r} is not a range of CPUs")
        numbers += range(first, last + 1)
    return list(dict.fromkeys(numbers))


def join(numbers: Iterable[int]) -> str:
    items = []
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        items.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(items)
