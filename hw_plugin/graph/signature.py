"""Turns a forward pass's arguments and result into flat lists of tensors, and back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from vllm.sequence import IntermediateTensors


def _tensors(arguments: dict[str, Any]) -> dict[tuple[str, str | None], Tensor]:
    tensors: dict[tuple[str, str | None], Tensor] = {}
    for name, value in arguments.items():
        if isinstance(value, IntermediateTensors):
            tensors |= {(name, key): tensor for key, tensor in value.tensors.items()}
        elif value is not None and not (isinstance(value, list) and not value):
            tensors[name, None] = value
    return tensors


class Signature(NamedTuple):
    """Where a step's inputs are. A graph serves only the signature that it was traced with."""

    arguments: tuple[tuple[str, str | None], ...]  # Those that are not None.
    layers: tuple[str, ...]  # One for each distinct attention metadata.

    @classmethod
    def of(cls, arguments: dict[str, Any], metadata: dict[str, Any]) -> "Signature":
        layers = {id(value): layer for layer, value in metadata.items()}
        return cls(tuple(_tensors(arguments)), tuple(layers.values()))

    def takes(self, arguments: dict[str, Any]) -> bool:
        return self.arguments == tuple(_tensors(arguments))

    def inputs(self, arguments: dict[str, Any], metadata: dict[str, Any]) -> list[Tensor]:
        inputs = list(_tensors(arguments).values())
        for layer in self.layers:
            inputs += metadata[layer].tensors()
        return inputs

    def as_arguments(self, tensors: Sequence[Tensor]) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        for (name, key), tensor in zip(self.arguments, tensors, strict=True):
            if key is None:
                arguments[name] = tensor
            else:
                arguments.setdefault(name, IntermediateTensors({})).tensors[key] = tensor
        return arguments


class Returned(NamedTuple):
    """Hidden states or, from a pipeline stage before the last, tensors by name."""

    keys: tuple[str, ...] | None

    @classmethod
    def of(cls, result: Any) -> "Returned":
        return cls(tuple(result.tensors) if isinstance(result, IntermediateTensors) else None)

    def flatten(self, result: Any) -> list[Any]:
        return [result] if self.keys is None else list(result.tensors.values())

    def rebuild(self, tensors: Sequence[Tensor]) -> Any:
        if self.keys is None:
            return tensors[0]
        return IntermediateTensors(dict(zip(self.keys, tensors, strict=True)))
