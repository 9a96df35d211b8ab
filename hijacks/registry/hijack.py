"""One hijack: its declaration, its switch and its life."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from enum import StrEnum
from types import ModuleType
from typing import Any, ClassVar, TypeVar

import wrapt

from hijacks.registry.targets import Addition, Drift, Membership, SharedCut, Target, Wrap
from hw_plugin import logger
from hw_plugin.config import settings, upstream

Declared = TypeVar("Declared", bound=Callable[..., Any])


class State(StrEnum):
    ACTIVE = "active"  # Every target that this process has imported is patched.
    PENDING = "pending"  # No target is imported yet. Each is patched when it is.
    OFF = "off"
    UNAVAILABLE = "unavailable"  # An optional package that it needs is not installed.
    FAILED = "failed"


class HijackError(RuntimeError):
    """A hijack does not fit the installed code."""


def _exists(module: str) -> bool:
    """Whether the module exists. Unlike importlib's own search, it imports no parent package."""
    if module in sys.modules:
        return True
    spec = importlib.util.find_spec(module.partition(".")[0])
    for part in module.split(".")[1:]:
        if spec is None or spec.submodule_search_locations is None:
            return False
        spec = importlib.machinery.PathFinder.find_spec(part, [*spec.submodule_search_locations])
    return spec is not None


class Hijack:
    """A named change to code that has no hook for it. It applies wholly or not at all."""

    # Every one that this process has declared, in any package.
    everywhere: ClassVar[weakref.WeakSet["Hijack"]] = weakref.WeakSet()

    def __init__(
        self,
        name: str,
        *,
        summary: str,
        reason: str,
        retire_when: str,
        requires: Iterable[str] = (),
        prefix: str = "HW_PLUGIN",
        dispensable: bool = False,
    ) -> None:
        """Declares a hijack. It is skipped unless the optional packages in `requires` exist.

        A `dispensable` hijack keeps no answer right and no server safe, or else serves only a
        feature that refuses to start without it.
        """
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise ValueError(f"A hijack's name is lower-case letters, digits and _, not {name!r}")
        self.name = name
        self.summary, self.reason, self.retire_when = summary, reason, retire_when
        self.requires = tuple(requires)
        self.prefix, self.dispensable = prefix, dispensable
        self.toggle = f"{prefix}_HIJACK_{name.upper()}"
        self.targets: list[Target] = []
        self.relied_on: list[str] = []
        self.error: HijackError | None = None
        self._raises = True
        # wrapt cannot take an import hook back, so a hook checks that its token is still this one.
        self._installed: object | None = None
        Hijack.everywhere.add(self)

    def wraps(self, target: str, *, signature: str) -> Callable[[Declared], Declared]:
        """Declares a wrapt wrapper for "module:function" or "module:Class.method".

        `signature` is the one expected, without annotations or default values, as in
        "async (self, request, timeout=..., *, retry=...)". A new optional parameter after those
        is not drift.
        """

        def declare(wrapper: Declared) -> Declared:
            self.targets.append(Wrap(target, wrapper, signature))
            return wrapper

        return declare

    def around(
        self, target: str, *, signature: str, replaces: bool = False, outside: str | None = None
    ) -> Callable[[Declared], Declared]:
        """Like `wraps`, but declares a wrapper of the form `(proceed[, instance], *, name, ...)`.

        Its keyword-only parameters are given the call's arguments of those names. `proceed()` calls
        the original, and `proceed(name=value)` does so with an argument changed. A wrapper that
        `replaces` the original never calls it, so for it a new optional parameter is drift too.
        `outside` names a hijack that wraps the same function, whose wrapper this one must call.
        For a SharedCut it is "shared".
        """

        def declare(wrapper: Declared) -> Declared:
            self.targets.append(Wrap(target, wrapper, signature, True, replaces, outside))
            return wrapper

        return declare

    def joins(self, *cuts: SharedCut) -> None:
        """Joins shared cuts: while this hijack is installed, its name is in their `members`."""
        self.targets += (Membership(cut, self.name) for cut in cuts)

    def relies_on(self, *paths: str) -> None:
        """Declares other names that the hijack's feature uses, as "module:Class._attribute"."""
        self.relied_on += paths

    def _paths(self) -> list[str]:
        return [*(target.path for target in self.targets), *self.relied_on]

    def adds(self, target: str, *, name: str | None = None) -> Callable[[Declared], Declared]:
        """Declares a method to add to "module:Class", under its own name by default."""

        def declare(method: Declared) -> Declared:
            self.targets.append(Addition(f"{target}.{name or method.__name__}", method))
            return method

        return declare

    def switched_on(self) -> bool:
        return settings.switch(self.toggle, settings.switch(f"{self.prefix}_HIJACKS", True))

    def missing_packages(self) -> list[str]:
        return [package for package in self.requires if not _exists(package)]

    @property
    def state(self) -> State:
        """The current state, read from the targets themselves and not from what was intended."""
        if self.error:
            return State.FAILED
        if not self._installed:
            unavailable = self.switched_on() and self.missing_packages()
            return State.UNAVAILABLE if unavailable else State.OFF
        if any(target.displaced() for target in self.targets):
            return State.FAILED
        return State.ACTIVE if any(target.applied for target in self.targets) else State.PENDING

    def describe(self) -> dict[str, Any]:
        displaced = [target.path for target in self.targets if target.displaced()]
        detail = str(self.error or "")
        if displaced:
            detail = f"Other code has replaced {', '.join(displaced)}."
        elif self.state is State.UNAVAILABLE:
            detail = f"It needs {', '.join(self.missing_packages())}."
        elif self._installed and not all(target.applied for target in self.targets):
            modules = dict.fromkeys(target.module for target in self.targets if not target.applied)
            detail = f"Not imported in this process: {', '.join(modules)}."
        return {
            "name": self.name,
            "state": self.state.value,
            "toggle": self.toggle,
            "summary": self.summary,
            "targets": [target.path for target in self.targets],
            "relies_on": self.relied_on,
            "reason": self.reason,
            "retire_when": self.retire_when,
            "detail": detail,
        }

    def install(self, *, raises: bool = True) -> None:
        """Patches the targets that are imported, and each of the others as it is imported.

        On drift it takes the whole hijack back. Without `raises`, it then only logs a warning.
        """
        self._raises = raises
        if self.error and raises:
            raise self.error
        if self.error or self._installed or not self.switched_on() or self.missing_packages():
            return
        for target in self.targets:
            if not _exists(target.module):
                return self._fail(target.path, Drift(f"there is no module {target.module}"))
        token = self._installed = object()

        def on_import(module: ModuleType, name: str) -> None:
            if self._installed is token:
                self._apply(module, name)

        for name in dict.fromkeys(upstream.split(path)[0] for path in self._paths()):
            wrapt.register_post_import_hook(functools.partial(on_import, name=name), name)

    def import_targets(self) -> None:
        """Imports every module that an installed hijack names, so that no patch stays pending."""
        for path in self._paths():
            try:
                if self._installed:
                    importlib.import_module(upstream.split(path)[0])
            except Exception as error:
                if error is self.error:
                    raise
                self._fail(path, error)

    def drift(self) -> str | None:
        """Imports everything that it relies on, and returns what does not fit, if anything."""
        with contextlib.suppress(HijackError):
            self.import_targets()
        return str(self.error) if self.error else None

    def undo(self) -> None:
        """Restores the originals, and forgets a failure. The hijack can be installed again."""
        self._installed = self.error = None
        for target in reversed(self.targets):
            target.undo()

    def _apply(self, module: ModuleType, name: str) -> None:
        for path in self.relied_on:
            owner, parts = upstream.split(path)
            if owner == name and (missing := upstream.missing_part(module, parts)):
                return self._fail(path, Drift(f"{missing} no longer exists"))
        for target in self.targets:
            try:
                if target.module == name:
                    self._apply_in_order(target, module)
            except Exception as error:
                return self._fail(target.path, error)

    def _apply_in_order(self, target: Target, module: ModuleType) -> None:
        """Applies the target beneath wrappers that belong outside it, in any order of install."""
        applied = (each for hijack in Hijack.everywhere for each in hijack.targets if each.applied)
        name = "shared" if isinstance(target, Membership) else self.name
        outer = [each for each in applied if (each.path, each.outside) == (target.path, name)]
        for each in outer:
            each.undo()
        try:
            target.apply(module)
        finally:
            for each in outer:
                each.apply(module)

    def _fail(self, path: str, cause: Exception) -> None:
        self.undo()
        problem = cause if isinstance(cause, Drift) else repr(cause)
        verb = "use" if path in self.relied_on else "patch"
        self.error = HijackError(
            f"The hijack {self.name!r} cannot {verb} {path}: {problem}. Install versions "
            f"that match, or set {self.toggle}=0 to run without this hijack."
        )
        if not self._raises:
            logger.warning("%s Until then, this is missing: %s", self.error, self.summary)
            return
        # Whoever is importing the target may swallow the exception.
        logger.error("%s", self.error)
        raise self.error from cause
