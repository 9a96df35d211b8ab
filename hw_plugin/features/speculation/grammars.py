"""Drafts for requests with structured output."""

from typing import Any, cast

import numpy as np
import torch
import wrapt
from torch import Tensor
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

# Forced text allows no more tokens than this: those that it starts with.
_FEW = 24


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


def _allowed(grammar: Any, mask: Tensor) -> list[int]:
    """Returns the tokens that the grammar allows next, or none if they are many."""
    grammar.fill_bitmask(mask, 0)
    words = mask.numpy()[0]
    if np.count_nonzero(words) > _FEW:
        return []
    tokens = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
    return tokens.tolist() if len(tokens) <= _FEW else []


def forced_tokens(manager: StructuredOutputManager, request: Request, most: int) -> list[int]:
    """Returns up to `most` tokens that spell the text which the grammar forces next.

    It takes the longest token each time. The model may spell the text otherwise, so these are
    verified like any drafts. The back ends' own functions for this have no limit on their length.
    """
    grammar, own, tokenizer = (
        _grammar(request),
        request.structured_output_request,
        manager.tokenizer,
    )
    assert own and request.sampling_params
    mask = torch.zeros(1, -(-grammar.vocab_size // 32), dtype=torch.int32)
    forced: list[int] = []
    try:
        while (
            len(forced) < most and own.reasoning_ended is not False and not grammar.is_terminated()
        ):
            tokens = _allowed(grammar, mask)
            # Where it may end, nothing is forced.
            if not tokens or request.sampling_params.all_stop_token_ids.intersection(tokens):
                break
            pieces = dict(zip(tokenizer.convert_ids_to_tokens(tokens), tokens, strict=True))
            # Byte tokens such as <0x61> are never the usual spelling.
            texts = [text for text in pieces if text and not text.startswith("<0x")]
            longest = max(texts, key=len, default="")
            if not (longest and all(map(longest.startswith, texts))):
                break
            if not grammar.accept_tokens(request.request_id, [pieces[longest]]):
                break
            forced.append(pieces[longest])
    finally:
        if forced:
            grammar.rollback(len(forced))
    return forced
