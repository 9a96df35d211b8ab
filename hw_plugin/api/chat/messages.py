"""Reads and joins chat messages as a client sends them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

Message = dict[str, Any]
INSTRUCTING = "system", "developer"


def parts_of(message: Message) -> list[Any]:
    content = message.get("content") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):  # pydantic leaves an iterator, which can be read only once.
        content = message["content"] = [*content]
    return content


def _text_of_part(part: object) -> str | None:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else None


def text_of(message: Message) -> str:
    return "\n".join(filter(None, map(_text_of_part, parts_of(message))))


def count_media(message: Message) -> int:
    return sum(_text_of_part(part) is None for part in parts_of(message))


def count_leading_instructions(messages: Iterable[Message]) -> int:
    return len([*itertools.takewhile(lambda each: each.get("role") in INSTRUCTING, messages)])


def joined_content(first: Message, second: Message) -> str | list[Any]:
    """Returns both contents as one, which renders with that of `first` as its prefix."""
    contents = first.get("content"), second.get("content")
    if all(isinstance(content, str) for content in contents):
        return "{}\n\n{}".format(*contents)
    return parts_of(first) + parts_of(second)
