"""A set of hijacks, installed together."""

import os
from collections.abc import Iterable, Iterator

from hijacks.registry.hijack import Hijack
from hw_plugin import Refusal, settings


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
        prefix = settings.HIJACK_PREFIX
        names = [hijack.toggle.removeprefix(prefix) for hijack in self]
        for variable in os.environ:
            if variable.upper().startswith(prefix) and variable.removeprefix(prefix) not in names:
                meant = settings.nearest(variable.upper().removeprefix(prefix), names)
                raise Refusal(
                    f"{variable} switches no hijack. Did you mean {prefix}{meant}? "
                    "`hw-plugin patches` lists them all."
                )
        for hijack in self:
            hijack.switched_on()

    def install(self) -> None:
        self.check_switches()
        for hijack in self:
            hijack.install()

    def undo(self) -> None:
        for hijack in reversed(self._hijacks.values()):
            hijack.undo()
