"""Checks that a name which we rely on still exists in vLLM or LMCache.

A name is written "module:name" or "module:Class.name". The last part may be a function, a class, a
constant, a field, or an attribute that some method of the class assigns to.
"""

import dis
import importlib
import inspect
from collections.abc import Iterator
from types import CodeType, ModuleType

_ABSENT = object()


def split(path: str) -> tuple[str, list[str]]:
    """Returns a path's module, and the parts of its qualified name."""
    module, colon, qualified = path.partition(":")
    if not (module and colon and qualified):
        raise ValueError(f"A target is written module:name or module:Class.name, not {path!r}")
    return module, qualified.split(".")


def _code_of_methods(cls: type) -> Iterator[CodeType]:
    for base in cls.__mro__:
        for member in vars(base).values():
            if inspect.isroutine(member) and (
                code := getattr(inspect.unwrap(member), "__code__", None)
            ):
                yield code


def _instances_have(cls: type, name: str) -> bool:
    if any(name in inspect.get_annotations(base) for base in cls.__mro__):
        return True
    return any(
        step.opname == "STORE_ATTR" and step.argval == name
        for code in _code_of_methods(cls)
        if name in code.co_names
        for step in dis.get_instructions(code)
    )


def missing_part(module: ModuleType, parts: list[str]) -> str | None:
    """Returns the first part of a qualified name that does not exist, if any."""
    owner: object = module
    for part in parts:
        found = inspect.getattr_static(owner, part, _ABSENT)
        if found is _ABSENT and not (isinstance(owner, type) and _instances_have(owner, part)):
            return part
        owner = found
    return None


def problem_with(path: str) -> str | None:
    """Imports the path and returns what is wrong, or None. With no colon, it names a module."""
    module, parts = split(path) if ":" in path else (path, [])
    try:
        missing = missing_part(importlib.import_module(module), parts)
    except Exception as error:
        return f"{path} does not import ({error!r})"
    return f"{path} no longer exists" if missing else None


def members(owner: str, names: str) -> list[str]:
    """Returns the path of each of the space-separated `names` in `owner`, a "module:Class"."""
    return [f"{owner}.{name}" for name in names.split()]
