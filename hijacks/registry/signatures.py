"""Compares a function's signature with the one that a wrapper was written against."""

import inspect
from collections.abc import Callable
from typing import Any


def _text(function: Callable[..., Any], parameters: list[inspect.Parameter]) -> str:
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in parameters
    ]
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    text = str(inspect.Signature(bare)).replace("=Ellipsis", "=...")
    return f"async {text}" if is_async else text


def signature_of(function: Callable[..., Any]) -> str:
    """Returns the signature as Hijack.wraps takes it, with no annotations or default values."""
    function = inspect.unwrap(function)
    return _text(function, list(inspect.signature(function).parameters.values()))


def fits(function: Callable[..., Any], expected: str, *, by_position: bool, exact: bool) -> bool:
    """Whether the function has the expected signature.

    Unless `exact`, a new optional parameter fits, since the wrapper passes it through.
    If the wrapper takes arguments `by_position`, a new one must not have moved the others.
    """
    function, expected = inspect.unwrap(function), "".join(expected.split())
    known = {
        part.strip("*").partition("=")[0] for part in expected.partition("(")[2][:-1].split(",")
    }
    parameters = list(inspect.signature(function).parameters.values())
    kept = [p for p in parameters if exact or p.name in known or p.default is p.empty]
    positional = [p for p in kept if p.kind <= p.VAR_POSITIONAL]
    if by_position and parameters[: len(positional)] != positional:
        return False
    return "".join(_text(function, kept).split()) == expected
