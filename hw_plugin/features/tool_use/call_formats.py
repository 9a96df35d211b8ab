"""How to write calls for a template that lists tools, but leaves a call to be a message's text."""

import json
from collections.abc import Callable, Container, Sequence
from typing import Any

Calls = Sequence[tuple[str, Any]]
Writer = Callable[[Calls], str]


def _object(name: str, arguments: Any) -> str:
    return json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)


def _json_list(calls: Calls) -> str:
    return f"<|tool_call|>[{', '.join(_object(*call) for call in calls)}]"


def _tagged_json(calls: Calls) -> str:
    return "\n".join(f"<tool_call>\n{_object(*call)}\n</tool_call>" for call in calls)


def _python_list(calls: Calls) -> str:
    def literal(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)

    written = (
        f"{name}({', '.join(f'{key}={literal(value)}' for key, value in arguments.items())})"
        for name, arguments in calls
    )
    return f"<|tool_call_start|>[{', '.join(written)}]<|tool_call_end|>"


# By the marker that opens a call. These are the formats of Granite 3, SmolLM3 and LFM2.
_WRITERS: dict[str, Writer] = {
    "<|tool_call|>": _json_list,
    "<tool_call>": _tagged_json,
    "<|tool_call_start|>": _python_list,
}


def find(prompt: str, added_tokens: Container[str]) -> Writer | None:
    """Returns the writer for the call marker in the prompt, or else among the added tokens."""
    markers = (each for place in (prompt, added_tokens) for each in _WRITERS if each in place)
    return _WRITERS.get(next(markers, ""))
