"""Walks an operator's arguments. torch's pytree does too, but took a third of a trace's time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = [*value.values()]
    elif not isinstance(value, (tuple, list)):
        return [value]
    found = []
    for item in value:
        if isinstance(item, (tuple, list, dict)):
            found += leaves(item)
        else:
            found.append(item)
    return found


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value
