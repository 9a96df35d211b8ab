"""Takes the tensors out of a module's arguments or its result, and puts others in their places."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from vllm.sequence import IntermediateTensors

from hw_plugin.graph.trace import Uncapturable

# All of a value but its tensors' sizes and contents: its structure, and each leaf, with a tensor's
# type in that tensor's place. A graph serves one signature.
Signature = tuple[pytree.TreeSpec, list[object]]

_CONSTANTS = (type(None), bool, int, float, str)

pytree.register_pytree_node(
    IntermediateTensors,
    lambda value: ([value.tensors], None),
    lambda children, _: IntermediateTensors(*children),
)


def _is_leaf(value: object) -> bool:
    return type(value) in _CONSTANTS or isinstance(value, Tensor)


def _describe(leaves: list[Any], structure: pytree.TreeSpec) -> tuple[Signature, list[Tensor]]:
    described = [leaf.dtype if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return (structure, described), [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def flatten(value: object) -> tuple[Signature, list[Tensor]]:
    leaves, structure = pytree.tree_flatten(value)
    for leaf in itertools.filterfalse(_is_leaf, leaves):
        raise Uncapturable(f"it takes or returns a {type(leaf).__name__}")
    return _describe(leaves, structure)


@functools.cache
def _flat_call(count: int, names: tuple[str, ...]) -> pytree.TreeSpec:
    return pytree.tree_structure(((0,) * count, dict.fromkeys(names, 0)))


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Signature, list[Tensor]]:
    """Flattens `(args, kwargs)`, and spares each step the walk where no argument is nested."""
    if all(map(_is_leaf, leaves := [*args, *kwargs.values()])):
        return _describe(leaves, _flat_call(len(args), tuple(kwargs)))
    return flatten((args, kwargs))


def unflatten(signature: Signature, tensors: Sequence[Tensor]) -> Any:
    (structure, described), given = signature, iter(tensors)
    leaves = [next(given) if isinstance(leaf, torch.dtype) else leaf for leaf in described]
    return structure.unflatten(leaves)
