"""Takes the tensors out of a module's arguments or its result, and puts others in their places."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from vllm.sequence import IntermediateTensors

from hw_plugin.graph.trace import Uncapturable

# All of a value but its tensors' sizes and contents. A graph serves one signature.
Signature = tuple[Any, ...]

_CONSTANTS = (type(None), bool, int, float, str)


def _describe(value: Any, tensors: list[Tensor]) -> Signature:
    kind = type(value)
    if kind in _CONSTANTS:
        return None, value
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor, value.dtype
    if kind is tuple or kind is list:
        return kind, [_describe(item, tensors) for item in value]
    if kind is dict:
        return kind, [(key, _describe(item, tensors)) for key, item in value.items()]
    if kind is IntermediateTensors:
        return kind, _describe(value.tensors, tensors)
    raise Uncapturable(f"it takes or returns a {kind.__name__}")


def flatten(value: Any) -> tuple[Signature, list[Tensor]]:
    tensors: list[Tensor] = []
    return _describe(value, tensors), tensors


def _build(signature: Signature, tensors: Iterator[Tensor]) -> Any:
    kind, content = signature
    if kind is None:
        return content
    if kind is Tensor:
        return next(tensors)
    if kind is dict:
        return {key: _build(item, tensors) for key, item in content}
    if kind is IntermediateTensors:
        return kind(_build(content, tensors))
    return kind(_build(item, tensors) for item in content)


def unflatten(signature: Signature, tensors: Sequence[Tensor]) -> Any:
    return _build(signature, iter(tensors))
