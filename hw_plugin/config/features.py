"""A feature's declaration, and how a configuration is refused.

Each feature declares itself in its package's `__init__.py`, and catalog.py lists the declarations.
Code that only a hijack reaches needs none: that hijack declares it, with `Hijack.relies_on`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from types import ModuleType

from hw_plugin import Refusal
from hw_plugin.config import settings, upstream
from hw_plugin.config.vllm_types import VllmConfig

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
    """What a feature refuses, sets and runs. Its parts are named, since each process needs few.

    A part is written "module:name", and is imported where it runs.
    """

    name: str
    in_use: Callable[[VllmConfig], object] = lambda config: True
    # Names in vLLM, as config/upstream.py writes them, and modules of ours that must import.
    relies_on: Sequence[str] = ()
    rules: Callable[[VllmConfig], Iterable[Rule]] = lambda config: ()
    # Optional packages, without which there is nothing to check.
    requires: Sequence[str] = ()
    # The hijack that it cannot run without, and vLLM's name for what that hijack lets through.
    needs: str | None = None
    lets_through: str | None = None
    # The first changes any configuration before it is checked, and the second one that uses it.
    defaults: Callable[[VllmConfig], None] = lambda config: None
    after_checks: Callable[[VllmConfig], None] = lambda config: None
    # By a module of vLLM's, a function that adds to its registry once it is imported.
    on_import: Mapping[str, Callable[[ModuleType], None]] = field(default_factory=dict)
    # Each middleware with the hijack that switches it on, in the order that a request passes them.
    middleware: Sequence[tuple[str, str]] = ()
    policies: Sequence[str] = ()  # Subclasses of `Policy`.
    worker: Sequence[str] = ()  # Subclasses of `WorkerHooks`.
    runner_bases: Sequence[str] = ()  # Classes that go between our model runner and vLLM's.

    def refusals(self, config: VllmConfig) -> Iterator[Rule]:
        if self.needs:
            yield needs_hijack(self.name, self.needs)
        yield from self.rules(config)

    def is_available(self) -> bool:
        return all(map(find_spec, self.requires))

    def drift(self, imports_parts: bool = True) -> list[str]:
        """Returns a message for each name that the feature relies on and this vLLM lacks."""
        parts = *(path for _, path in self.middleware), *self.policies, *self.worker
        paths = [*self.relies_on, *((*parts, *self.runner_bases) if imports_parts else ())]
        found = map(upstream.problem_with, paths if self.is_available() else ())
        return [*filter(None, found)]

    def drift_rules(self, imports_parts: bool = True) -> list[Rule]:
        remedy = "Install a release of vLLM that this release of the plugin has been tested on"
        drift = self.drift(imports_parts)
        return [(True, f"{self.name} on this vLLM: {found}", remedy) for found in drift]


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
