"""Bounds the whitespace in JSON that a grammar allows, so that a model cannot write it for ever."""

import json
from typing import Any

import xgrammar

# Enough for a line's end and seven levels of indentation by four.
MOST_BLANKS = 32


def _bound(node: object) -> None:
    if isinstance(node, dict) and node.get("type") == "json_schema":
        node["max_whitespace_cnt"] = node.get("max_whitespace_cnt") or MOST_BLANKS
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            _bound(child)


def with_blanks_after_separators(grammar: str) -> str:
    """Loosens llguidance's grammar of compact JSON. It can count blanks only in a separator."""
    parsed = json.loads(grammar)
    options = parsed["grammars"][0]["json_schema"]["x-guidance"]
    for name, separator in (("item_separator", ","), ("key_separator", ":")):
        options.setdefault(name, rf"{separator}[ \t\r\n]{{0,{MOST_BLANKS}}}")
    return json.dumps(parsed)


class BoundedCompiler(xgrammar.GrammarCompiler):
    def compile_json_schema(self, schema: Any, **options: Any) -> xgrammar.CompiledGrammar:
        return super().compile_json_schema(schema, max_whitespace_cnt=MOST_BLANKS, **options)

    def compile_structural_tag(
        self, given: Any, triggers: list[str] | None = None
    ) -> xgrammar.CompiledGrammar:
        """Takes a structural tag as JSON, or in the older form of a list with its triggers."""
        if triggers is not None:
            given = xgrammar.StructuralTag.from_legacy_structural_tag(given, triggers)
            given = given.model_dump_json()
        _bound(tag := json.loads(given))
        return super().compile_structural_tag(json.dumps(tag))
