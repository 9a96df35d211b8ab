"""Gives a wrapper the arguments that it asks for by name, however the caller passed them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
# What wrapt calls: with the original, the instance or None, and the call's arguments.
WraptWrapper = Callable[[Callable[..., Any], Any, Arguments, Keywords], Any]


@dataclass(slots=True, eq=False, repr=False)
class Proceed:
    """Calls the original with the caller's arguments. Keywords replace some of them."""

    _original: Callable[..., Any]
    _args: Arguments
    _kwargs: Keywords
    _positions: dict[str, int]

    def __call__(self, **changes: object) -> Any:
        args, kwargs = list(self._args), dict(self._kwargs)
        for name, value in changes.items():
            if self._positions.get(name, len(args)) < len(args):
                args[self._positions[name]] = value
            else:
                kwargs[name] = value
        return self._original(*args, **kwargs)


def by_name(
    wrapper: Callable[..., Any], original: Callable[..., Any], is_method: bool
) -> WraptWrapper:
    """Adapts `wrapper(proceed[, instance], *, name, ...)` to wrapt's form.

    Positions are worked out once, here, because some wrappers run in every step of the engine.
    """
    parameters = list(inspect.signature(inspect.unwrap(original)).parameters.values())[is_method:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    positions = {p.name: index for index, p in enumerate(positional)}
    defaults = {p.name: p.default for p in parameters}
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
    more = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), None)
    own = inspect.signature(wrapper).parameters.values()
    asked = [p.name for p in own if p.kind is p.KEYWORD_ONLY]
    takes_instance = len(own) - len(asked) > 1
    if unknown := [name for name in asked if name not in defaults]:
        raise TypeError(f"the wrapper asks for {', '.join(unknown)}, which is not a parameter")

    def value_of(name: str, args: Arguments, kwargs: Keywords) -> object:
        if name == rest:
            return args[len(positions) :]
        if name == more:
            return {key: value for key, value in kwargs.items() if key not in defaults}
        if positions.get(name, len(args)) < len(args):
            return args[positions[name]]
        return kwargs.get(name, defaults[name])

    def call(
        wrapped: Callable[..., Any], instance: object, args: Arguments, kwargs: Keywords
    ) -> Any:
        named = {name: value_of(name, args, kwargs) for name in asked}
        if any(value is inspect.Parameter.empty for value in named.values()):
            return wrapped(*args, **kwargs)  # Python then names the argument that is missing.
        proceed = Proceed(wrapped, args, kwargs, positions)
        return wrapper(proceed, instance, **named) if takes_instance else wrapper(proceed, **named)

    return call
