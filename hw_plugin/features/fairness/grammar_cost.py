"""Estimates the seconds that a structured output takes to compile, from its definition alone.

A compilation cannot be stopped once it has begun. The rates are xgrammar's, on one core with a
vocabulary of 49,000 tokens.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from hw_plugin.config.vllm_types import StructuredOutputsParams

MOST_SECONDS = 4.0

_PROPERTY, _PAIR_OF_OPTIONAL, _PAIR_OF_CHOICES = 3e-4, 1.5e-6, 3e-8
# For each place in a pattern, once its repeats are written out. Most tokens fit a wide one.
_WIDE, _NARROW, _LITERAL = 4e-3, 3e-4, 2e-5
_GRAMMAR_CHARACTER = 3e-6
# Longer repeats are counted as they run, and not written out.
_LONGEST_REPEAT = 128


def _of_parsed(pattern: Any) -> Iterator[float]:
    for code, value in pattern:
        if code.name.endswith("REPEAT"):
            low, high, inner = value
            count = min(low + 1 if high == _parser.MAXREPEAT else high, _LONGEST_REPEAT)
            yield count * max(sum(_of_parsed(inner)), _NARROW)
        elif code.name == "SUBPATTERN":
            yield from _of_parsed(value[-1])
        elif code.name == "BRANCH":
            yield from (cost for branch in value[1] for cost in _of_parsed(branch))
        elif code.name == "IN":
            yield _WIDE if re.search("NEGATE|CATEGORY_NOT", str(value)) else _NARROW
        else:
            yield _WIDE if code.name in ("ANY", "NOT_LITERAL") else _LITERAL


def _of_pattern(pattern: object) -> float:
    if not isinstance(pattern, str):
        return 0
    if (least := len(pattern) * _LITERAL) <= MOST_SECONDS:
        with suppress(re.error, RecursionError, OverflowError):  # vLLM judges its syntax.
            return sum(_of_parsed(_parser.parse(pattern)))
    return least


def _of_choices(choices: object) -> float:
    return len(choices) ** 2 * _PAIR_OF_CHOICES if isinstance(choices, list) else 0


def _of_object(schema: dict[str, Any]) -> float:
    if not isinstance(properties := schema.get("properties"), dict):
        return 0
    required = schema.get("required")
    names = {name for name in required if isinstance(name, str)} if type(required) is list else ()
    optional = len(properties.keys() - names)
    # Any optional property may follow any other, and a bound needs a copy of that for each count.
    bounds = (schema.get(f"{end}Properties") for end in ("min", "max"))
    counts = max([1, *(min(bound, optional) for bound in bounds if isinstance(bound, int))])
    return len(properties) * _PROPERTY + counts * optional**2 * _PAIR_OF_OPTIONAL


def _of_schemas(root: object) -> Iterator[float]:
    """Yields the compile costs, in seconds, of every schema nested in a JSON value."""
    pending = []
    with suppress(ValueError, RecursionError):  # vLLM refuses it.
        pending = [json.loads(root) if isinstance(root, str) else root]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield _of_object(value) + _of_choices(value.get("enum"))
            yield _of_pattern(value.get("pattern"))
            if isinstance(patterns := value.get("patternProperties"), dict):
                yield from map(_of_pattern, patterns)
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def seconds(wanted: StructuredOutputsParams) -> float:
    return (
        sum(_of_schemas(wanted.json))
        + sum(_of_schemas(wanted.structural_tag))
        + _of_pattern(wanted.regex)
        + _of_choices(wanted.choice)
        + len(wanted.grammar or "") * _GRAMMAR_CHARACTER
    )
