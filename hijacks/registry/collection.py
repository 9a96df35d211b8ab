"""A set of hijacks, installed together."""

import os
from collections.abc import Iterable, Iterator

from hijacks.registry.hijack import Hijack
from hw_plugin import Refusal
from hw_plugin.config import settings


class Registry:
    def __init__(self, hijacks: Iterable[Hijack]) -> None:
        self._hijacks: dict[str, Hijack] = {}
        for hijack in hijacks:
            if self._hijacks.setdefault(hijack.name, hijack) is not hijack:
                raise ValueError(f"Two hijacks are named {hijack.name!r}")

    def __iter__(self) -> Iterator[Hijack]:
        return iter(self._hijacks.values())

    def __getitem__(self, name: str) -> Hijack:
        return self._hijacks[name]

    def check_switches(self) -> None:
        """Raises for a bad value, or a switch that names no hijack."""
        for prefix in {f"{hijack.prefix}_HIJACK_" for hijack in self}:
            names = [hijack.toggle.removeprefix(prefix) for hijack in self]
            for name in os.environ:
                if name.upper().startswith(prefix) and name.removeprefix(prefix) not in names:
                    meant = settings.nearest(name.upper().removeprefix(prefix), names)
                    raise Refusal(f"{name} switches no hijack. Did you mean {prefix}{meant}?")
        for hijack in self:
            hijack.switched_on()

    def install(self, *, raises: bool = True) -> None:
        self.check_switches()
        for hijack in self:
            hijack.install(raises=raises)

    def undo(self) -> None:
        for hijack in reversed(self._hijacks.values()):
            hijack.undo()
