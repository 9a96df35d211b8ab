"""The two kinds of change that a hijack makes: wrapping a function, and adding a method.

Each checks its target, applies itself, and can undo itself. Undoing is the hard part, because other
code may since have wrapped our wrapper, with wrapt or with a plain closure. The wrappers then form
a chain, and ours is cut out of the middle of it.
"""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

import wrapt

from hijacks.registry import binding
from hijacks.registry.signatures import fits, signature_of
from hw_plugin.config import upstream

_ABSENT = object()


class Drift(Exception):
    """The target is not what the hijack was written against."""


def _cells(link: object) -> list[CellType]:
    """The functions in a plain function's closure. A wrapt proxy passes isinstance for one."""
    closure = link.__closure__ if type(link) is FunctionType else None
    return [cell for cell in closure or () if cell != CellType() and callable(cell.cell_contents)]


def _inner(link: object) -> Iterator[Any]:
    """What a wrapper may call."""
    if hasattr(link, "__wrapped__"):
        yield link.__wrapped__
    yield from (cell.cell_contents for cell in _cells(link))


def _chain(outermost: object) -> list[Any]:
    links = [outermost]
    for link in links:
        links += [inner for inner in _inner(link) if not any(inner is known for known in links)]
    return links


def _rebind_imports(old: object, new: object) -> None:
    """Reaches the copies that `from module import name` has made."""
    for module in list(sys.modules.values()):
        # Asking a lazy module for anything could import it.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            for alias in [key for key, value in list(namespace.items()) if value is old]:
                namespace[alias] = new


class Target(ABC):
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
            self._restore(vars(self._owner).get(self._name, _ABSENT))
            self._owner = None

    def displaced(self) -> bool:
        """Whether someone has since replaced the patched attribute outright."""
        if not self.applied:
            return False
        chain = _chain(vars(self._owner).get(self._name))
        return not any(self._is_ours(link) for link in chain)

    @abstractmethod
    def _patch(self, owner: object, found: object) -> None: ...

    @abstractmethod
    def _restore(self, found: object) -> None: ...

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
    ) -> None:
        super().__init__(path)
        self._by_name, self._replaces = by_name, replaces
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
        self._inherited = self._name not in vars(owner)
        # After an undo, a reference that someone kept passes straight through.
        live = self._live = [True]
        self._handle = wrapt.FunctionWrapper(found, wrapper, enabled=lambda: bool(live))
        setattr(owner, self._name, self._handle)
        if isinstance(owner, ModuleType):
            _rebind_imports(found, self._handle)

    def _is_ours(self, link: object) -> bool:
        # Reading a method from its class gives a bound form of the wrapper.
        return link is self._handle or getattr(link, "_self_parent", None) is self._handle

    def _restore(self, found: object) -> None:
        self._live.clear()
        original = self._handle.__wrapped__
        if found is self._handle and self._inherited:
            delattr(self._owner, self._name)
        elif found is self._handle:
            setattr(self._owner, self._name, original)
        else:
            self._splice_out(found)
        if isinstance(self._owner, ModuleType):
            _rebind_imports(self._handle, original)

    def _splice_out(self, outermost: object) -> None:
        """Points the wrappers above ours at what ours wraps."""
        for link in _chain(outermost):
            wraps_ours = self._is_ours(getattr(link, "__wrapped__", None))
            if wraps_ours and type(link) not in (staticmethod, classmethod):
                link.__wrapped__ = link.__wrapped__.__wrapped__
            for cell in _cells(link):
                if self._is_ours(cell.cell_contents):
                    cell.cell_contents = cell.cell_contents.__wrapped__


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

    def _restore(self, found: object) -> None:
        if not self.displaced():
            delattr(self._owner, self._name)
