"""A reasoning parser for a model that decides for itself whether to reason.

vLLM's parsers for `<think>` take a reply with no tags for reasoning. This one finds reasoning only
in a reply that begins with the opening tag.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.reasoning import ReasoningParser

if TYPE_CHECKING:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.tokenizers import TokenizerLike

    Request = ChatCompletionRequest | ResponsesRequest


@functools.lru_cache(1)
def _tags(tokenizer: TokenizerLike) -> tuple[str, str]:
    """Returns the opening and closing tags, with the publisher's prefix if its tokens have one."""
    own = (name for name in tokenizer.get_added_vocab() if re.fullmatch(r"<(\w+:)?think>", name))
    opening = max(own, key=len, default="<think>")
    return opening, f"</{opening[1:]}"


class OptionalReasoningParser(ReasoningParser):
    def __init__(self, tokenizer: TokenizerLike, *args: object, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._opening, self._closing = _tags(tokenizer)
        self._opening_ids, self._closing_ids = (
            tokenizer.encode(tag, add_special_tokens=False) for tag in _tags(tokenizer)
        )
        self._reads_a_reply = self._has_opened = self._has_ended = False
        self._held = ""  # Streamed text that may be the start of a tag.

    @property
    def reasoning_start_str(self) -> str:
        return self._opening

    @property
    def reasoning_end_str(self) -> str:
        return self._closing

    def adjust_request(self, request: Request) -> Request:
        if not self.model_tokenizer.decode(self._closing_ids, skip_special_tokens=True):
            request.skip_special_tokens = False
        return request

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._reads_a_reply = True

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        # A parser with no prompt is asked on behalf of a grammar, which must not wait for
        # reasoning that may never come.
        return not self._reads_a_reply

    def is_reasoning_end_streaming(
        self, input_ids: Sequence[int], delta_ids: Iterable[int]
    ) -> bool:
        return self._has_ended

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """Returns the number of reasoning tokens, or 0 if the tags are not single tokens."""
        if len(self._closing_ids) > 1 or self._opening_ids[0] not in token_ids[:2]:
            return 0
        closing = self._closing_ids[0]
        end = token_ids.index(closing) if closing in token_ids else len(token_ids)
        return end - token_ids.index(self._opening_ids[0]) - 1

    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        closing = self._closing_ids[-1]
        is_closed = self._has_opened and closing in input_ids
        return input_ids[input_ids.index(closing) + 1 :] if is_closed else input_ids

    def extract_reasoning(
        self, model_output: str, request: Request
    ) -> tuple[str | None, str | None]:
        before, opened, rest = model_output.partition(self._opening)
        if before.strip() or not opened:
            return None, model_output
        reasoning, _, content = rest.partition(self._closing)
        return reasoning or None, content or None

    def extract_reasoning_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
    ) -> DeltaMessage | None:
        text = self._held = self._held + delta_text
        if not self._has_opened:
            if not text.lstrip().startswith(self._opening):
                self._has_ended = not self._opening.startswith(text.lstrip())
                return DeltaMessage(content=text) if self._has_ended else None
            self._has_opened, text = True, text.partition(self._opening)[2]
        reasoning, closed, content = text.partition(self._closing)
        self._has_ended, self._held = bool(closed), ""
        if not closed and self._closing.startswith(last := text[text.rfind("<") :]):
            reasoning, self._held = text.removesuffix(last), last
        if reasoning or content:
            return DeltaMessage(reasoning=reasoning or None, content=content or None)
        return None

    def get_streaming_fallback_content(self, text: str, request: Request) -> str:
        """Returns a whole reply that was held back because it is the start of the opening tag."""
        return "" if self._has_opened else self._held
