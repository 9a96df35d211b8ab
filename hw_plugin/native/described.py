"""The kernels' operators and enums, as the library describes them."""

from enum import IntEnum
from typing import Any, NamedTuple

from hw_plugin.native import library


class Operator(NamedTuple):
    """An operator's traits, and its marked arguments by position. See kernels/ops/registry.h."""

    traits: list[str]
    position: dict[str, int]
    rows: list[int]
    columns: list[int]
    written: list[int]
    shared: list[int]


def _operator(traits: str, arguments: str) -> Operator:
    listed = [*enumerate(argument.split(":") for argument in arguments.split())]
    marked = ([n for n, (_, *marks) in listed if mark in marks] for mark in Operator._fields[2:])
    return Operator(traits.split(), {name: n for n, (name, *_) in listed}, *marked)


OPERATORS = {name: _operator(*lists) for name, lists in library.describe("operator").items()}


def with_trait(trait: str) -> frozenset[str]:
    return frozenset(name for name, operator in OPERATORS.items() if trait in operator.traits)


def _enum(name: str) -> Any:
    (members,) = library.describe("enum")[name]
    return IntEnum(name, members.upper(), start=0, module=__name__)


Activation: Any = _enum("Activation")
Arithmetic: Any = _enum("Arithmetic")
Function: Any = _enum("Function")
Reduction: Any = _enum("Reduction")
Rule: Any = _enum("Rule")
