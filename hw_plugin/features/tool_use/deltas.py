"""Gives a streaming parser one token at a time, and joins what it makes of them."""

from collections.abc import Callable, Iterator
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage


def _pieces(tokenizer: Any, text: str, tokens: list[int]) -> Iterator[str]:
    """Splits `text` into a piece for each token, empty for a skipped token or partial character."""
    for token in tokens[:-1]:
        own = tokenizer.decode([token], skip_special_tokens=False)
        end = text.index(own) + len(own) if own in text else 0
        yield text[:end]
        text = text[end:]
    yield text


def _add(whole: Any, part: Any, *fields: str) -> None:
    for field in fields:
        if more := getattr(part, field):
            setattr(whole, field, (getattr(whole, field) or "") + more)


def one_by_one(
    parse: Callable[..., DeltaMessage | None],
    tokenizer: Any,
    text: str,
    tokens: list[int],
    finished: bool,
) -> DeltaMessage | None:
    whole = None
    for place, piece in enumerate(_pieces(tokenizer, text, tokens)):
        is_last = finished and place == len(tokens) - 1
        part = parse(delta_text=piece, delta_token_ids=[tokens[place]], finished=is_last)
        if whole is None or part is None:
            whole = whole or part
            continue
        _add(whole, part, "content", "reasoning")
        for call in part.tool_calls:
            last = whole.tool_calls[-1] if whole.tool_calls else None
            if last and last.index == call.index and last.function and call.function:
                _add(last.function, call.function, "name", "arguments")
            else:
                whole.tool_calls = [*whole.tool_calls, call]
    return whole
