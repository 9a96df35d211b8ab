"""Keeps the end of a chat template in a truncated input, since the model may pool there."""

from collections.abc import Callable


def restore_ending(tokens: list[int], encode: Callable[[str], list[int]]) -> None:
    """Overwrites the last tokens with those that `encode` puts after any text."""
    one, other = (reversed(encode(text)) for text in "12")
    for place, first, second in zip(reversed(range(len(tokens))), one, other, strict=False):
        if first != second:
            return
        tokens[place] = first
