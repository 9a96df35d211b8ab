"""The changes that a hijack makes: wrapping a function, alone or with others, and adding a method.

Each checks its target, applies itself, and can undo itself.
"""

import contextlib
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from hijacks.registry import binding
from hijacks.registry.signatures import fits, signature_of
from hw_plugin.config import upstream

_ABSENT = object()


class Drift(Exception):
    """The target is not what the hijack was written against."""


def _rebind_imports(old: object, new: object) -> None:
    """Replaces `old` with `new` in every module, as `from module import name` makes copies."""
    for module in list(sys.modules.values()):
        # Asking a lazy module for anything could import it.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            for alias in [key for key, value in list(namespace.items()) if value is old]:
                namespace[alias] = new


class Target(ABC):
    # The hijack whose wrapper of the same function must run inside this one.
    outside: str | None = None

    def __init__(self, path: str) -> None:
        self.path = path
        self.module, (*self._owners, self._name) = upstream.split(path)
        self._owner: Any = None

    @property
    def applied(self) -> bool:
        return self._owner is not None

    def apply(self, module: ModuleType) -> None:
        owner: Any = module
        for name in self._owners:
            if not hasattr(owner, name):
                raise Drift(f"{name} no longer exists")
            owner = getattr(owner, name)
        self._patch(owner, inspect.getattr_static(owner, self._name, _ABSENT))
        self._owner = owner

    def undo(self) -> None:
        if self.applied:
            self._restore()
            self._owner = None

    def displaced(self) -> bool:
        """Whether someone has since replaced the patched attribute outright."""
        if not self.applied:
            return False
        return not any(map(self._is_ours, wrapt.wrapper_chain(vars(self._owner).get(self._name))))

    @abstractmethod
    def _patch(self, owner: object, found: object) -> None: ...

    @abstractmethod
    def _restore(self) -> None: ...

    @abstractmethod
    def _is_ours(self, link: object) -> bool: ...


class Wrap(Target):
    def __init__(
        self,
        path: str,
        wrapper: Callable[..., Any],
        signature: str,
        by_name: bool = False,
        replaces: bool = False,
        outside: str | None = None,
    ) -> None:
        super().__init__(path)
        self._by_name, self._replaces, self.outside = by_name, replaces, outside
        self._wrapper, self._signature = wrapper, signature

    def _patch(self, owner: object, found: object) -> None:
        if found is _ABSENT:
            raise Drift(f"{self._name} no longer exists")
        if not inspect.isroutine(found):
            raise Drift(f"it is now a {type(found).__name__}, not a function")
        if not fits(found, self._signature, by_position=not self._by_name, exact=self._replaces):
            raise Drift(f"its signature is {signature_of(found)}, not {self._signature}")
        wrapper = self._wrapper
        if self._by_name:
            is_method = isinstance(owner, type) and not isinstance(found, staticmethod)
            wrapper = binding.by_name(wrapper, found, is_method)
        # After an undo, a reference that someone kept passes straight through.
        live = self._live = [True]
        self._handle = wrapt.wrap_object(
            owner, self._name, wrapt.FunctionWrapper, (wrapper, lambda: bool(live))
        )
        if isinstance(owner, ModuleType):
            _rebind_imports(found, self._handle)

    def _is_ours(self, link: object) -> bool:
        # Reading a method from its class gives a bound form of the wrapper.
        return link is self._handle or getattr(link, "_self_parent", None) is self._handle

    def _restore(self) -> None:
        self._live.clear()
        with contextlib.suppress(wrapt.WrapperNotOutermostError):  # A closure holds it.
            wrapt.unwrap_object(self._owner, self._name, self._handle, missing_ok=True)
        if isinstance(self._owner, ModuleType):
            _rebind_imports(self._handle, self._handle.__wrapped__)


class SharedCut(Wrap):
    """One wrapper for several hijacks. It is in place while any of them is installed."""

    def __init__(self, path: str, wrapper: Callable[..., Any], signature: str) -> None:
        super().__init__(path, wrapper, signature, by_name=True)
        self.members: set[str] = set()

    @classmethod
    def around(cls, target: str, *, signature: str) -> Callable[[Callable[..., Any]], "SharedCut"]:
        return lambda wrapper: cls(target, wrapper, signature)


class Membership(Target):
    def __init__(self, cut: SharedCut, hijack: str) -> None:
        super().__init__(cut.path)
        self._cut, self._hijack = cut, hijack

    def _patch(self, owner: object, found: object) -> None:
        if not self._cut.members:
            self._cut.apply(sys.modules[self.module])
        self._cut.members.add(self._hijack)

    def _is_ours(self, link: object) -> bool:
        return self._cut._is_ours(link)

    def _restore(self) -> None:
        self._cut.members.remove(self._hijack)
        if not self._cut.members:
            self._cut.undo()


class Addition(Target):
    def __init__(self, path: str, method: object) -> None:
        super().__init__(path)
        self._method = method

    def _patch(self, owner: object, found: object) -> None:
        if found is not _ABSENT:
            raise Drift(f"it already has {self._name}, which the hijack was to add")
        setattr(owner, self._name, self._method)

    def _is_ours(self, link: object) -> bool:
        return link is self._method

    def _restore(self) -> None:
        if not self.displaced():
            delattr(self._owner, self._name)
