"""Drafts for requests with structured output."""

from typing import Any, cast

import wrapt
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager


class _WithDrafts(wrapt.ObjectProxy):
    """The engine's configuration, as if it had asked for speculation."""

    def __init__(self, config: object, drafts: int) -> None:
        super().__init__(config)
        self._self_drafts = drafts

    @property
    def num_spec_tokens_for_verification(self) -> int:
        return self._self_drafts


def make_masks_for_drafts(manager: StructuredOutputManager, drafts: int) -> None:
    """Has vLLM give each request a mask for each of up to so many drafts, as well as its own."""
    manager.vllm_config = cast(Any, _WithDrafts(manager.vllm_config, drafts))


def _grammar(request: Request) -> Any:
    assert request.structured_output_request
    return request.structured_output_request.grammar


def can_roll_back(request: Request) -> bool:
    """Returns whether the grammar is xgrammar's or llguidance's, which can undo any tokens."""
    return hasattr(_grammar(request), "matcher") or hasattr(_grammar(request), "ll_matcher")


def forced_tokens(manager: StructuredOutputManager, request: Request) -> list[int]:
    """Returns the usual tokens for the text that the grammar forces next.

    The model may still spell that text with other tokens, so they are verified like any drafts.
    """
    grammar, own = _grammar(request), request.structured_output_request
    if not own or own.reasoning_ended is False or grammar.is_terminated():
        return []
    if hasattr(grammar, "ll_matcher"):
        return grammar.ll_matcher.compute_ff_tokens()
    try:
        text = grammar.matcher.find_jump_forward_string()
    except UnicodeDecodeError:  # The last token ended within a character.
        return []
    return manager.tokenizer.encode(text, add_special_tokens=False) if text else []
