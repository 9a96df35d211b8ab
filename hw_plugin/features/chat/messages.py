"""Reads and joins chat messages as a client sends them."""

import itertools
from collections.abc import Iterable, Sequence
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


def joined_content(pieces: Sequence[Message]) -> str | list[Any]:
    """Returns the messages' contents as one, which renders with the first as its prefix."""
    contents: list[Any] = [piece.get("content") for piece in pieces]
    if all(isinstance(content, str) for content in contents):
        return "\n\n".join(contents)
    return [part for piece in pieces for part in parts_of(piece)]
