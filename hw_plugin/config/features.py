"""How a feature states what it relies on in vLLM, and which configurations it refuses.

Each feature has a `Feature` in its own folder, and startup/checks.py gathers them. Code that is
reached only through a hijack is declared on that hijack instead, with `Hijack.relies_on`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from hw_plugin import Refusal
from hw_plugin.config import settings, upstream

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Whether the user has asked for something, what that is called, and the remedy.
Rule = tuple[object, str, str]

# The key in `additional_config` of what the summary says about tools and reasoning.
PARSERS = "hw_plugin_parsers"
# The name of our own reasoning parser, for a model that may or may not reason.
OPTIONAL_REASONING = "optional_think"

# By a hijack's name, a function that tries it on the installed vLLM and returns what is wrong.
# The hijacks fill this in as they are installed, since this package may not import them.
hijack_checks: dict[str, Callable[[], str | None]] = {}
# The names of the hijacks that keep answers right or the server safe, filled in likewise.
essential_hijacks: set[str] = set()


@dataclass(frozen=True)
class Feature:
    name: str
    in_use: Callable[[VllmConfig], object]
    # Names in vLLM, as config/upstream.py writes them, and modules of ours that must import.
    relies_on: Sequence[str] = ()
    rules: Callable[[VllmConfig], Iterable[Rule]] = lambda config: ()
    # Optional packages, without which there is nothing to check.
    requires: Sequence[str] = ()

    def is_available(self) -> bool:
        return all(map(find_spec, self.requires))

    def drift(self) -> list[str]:
        """Returns a message for each name that the feature relies on and this vLLM lacks."""
        paths = self.relies_on if self.is_available() else ()
        return [problem for path in paths if (problem := upstream.problem_with(path))]

    def drift_rules(self) -> list[Rule]:
        remedy = "Install a release of vLLM that this release of the plugin has been tested on"
        return [(True, f"{self.name} on this vLLM: {found}", remedy) for found in self.drift()]


def refuse(rules: Iterable[Rule]) -> None:
    """Raises one Refusal that names every rule that applies."""
    found = [f"vllm-hw-plugin cannot run {name}. {remedy}." for hit, name, remedy in rules if hit]
    if found:
        raise Refusal("\n".join(found))


def _hijack_drift(name: str) -> str | None:
    return hijack_checks[name]() if name in hijack_checks else None


def hijack_works(name: str) -> bool:
    return settings.hijack_is_on(name) and not _hijack_drift(name)


def uses_hijack(feature: str, name: str) -> Rule:
    """Returns a rule that refuses to start if the hijack is on but does not fit this vLLM."""
    problem = _hijack_drift(name)
    return problem, f"{feature} on this vLLM", (problem or "").removesuffix(".")


def check_essential_hijacks() -> None:
    """Refuses to start if an essential hijack is switched on and does not fit this vLLM."""
    refuse(uses_hijack("safely", name) for name in sorted(essential_hijacks))


def needs_hijack(feature: str, name: str) -> Rule:
    if settings.hijack_is_on(name):
        return uses_hijack(feature, name)
    remedy = f"Set {settings.HIJACK_PREFIX}{name.upper()}=1"
    return True, f"{feature} without the hijack {name}", remedy
