"""Overrides methods of an object that vLLM has already built, by giving it a subclass.

vLLM has no hook for choosing the class of a model's modules or of its runner's helpers. A subclass,
unlike an attribute set on the object, shows in its type and can call `super()`.
"""

import functools
from typing import TypeVar, cast

Mixin = TypeVar("Mixin")


@functools.cache
def _subclass(mixin: type, original: type) -> type:
    # Python changes an object's class only for one with the same layout, which a class takes from
    # its first base. So the original is the first base, and the metaclass looks in the mixin first.
    class MixinFirst(type(original)):  # type: ignore[misc]
        def mro(cls) -> list[type]:
            added = [base for base in mixin.__mro__ if base not in original.__mro__]
            return [cls, *added, *original.__mro__]

    # It keeps the original's name, by which transformers and vLLM look classes up.
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return MixinFirst(original.__name__, (original, mixin), names)


def extend(instance: object, mixin: type[Mixin]) -> Mixin:
    """Puts `mixin` ahead of the instance's class, and returns the instance. No __init__ runs."""
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(mixin, type(instance))  # type: ignore[arg-type]
    return cast(Mixin, instance)
