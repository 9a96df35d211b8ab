"""The error for one input of a batch that is longer than the model can take."""

import asyncio
import itertools
from collections.abc import Awaitable
from typing import Any

from vllm.exceptions import VLLMValidationError

# vLLM stops tokenizing at the limit. Beyond this, counting the rest would hold up the refusal.
_MOST_COUNTED_CHARACTERS = 200_000
_OF_LENGTH = "input_tokens", "input_text"


class Numbering:
    """Wraps a pooling IO processor for one request, to say which input is too long."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._indices = processor, itertools.count()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._processor, name)

    def _length(self, given: dict[str, Any]) -> str | None:
        prompt = given.get("prompts")
        prompt = prompt if isinstance(prompt, dict) else {}
        if ids := prompt.get("prompt_token_ids"):
            return f"{len(ids):,} tokens"
        texts = [prompt.get("prompt")] if prompt else [given.get("data_1"), given.get("data_2")]
        if not all(isinstance(text, str) for text in texts):
            return None
        if (characters := sum(len(text or "") for text in texts)) > _MOST_COUNTED_CHARACTERS:
            return f"{characters:,} characters"
        count = len(self._processor.renderer.get_tokenizer()(*texts)["input_ids"])
        return f"{count:,} tokens" + " with its query" * (len(texts) == 2)

    def _explained(
        self, error: VLLMValidationError, index: int, given: dict[str, Any]
    ) -> Exception:
        if error.parameter not in _OF_LENGTH:
            return error
        length, limit = self._length(given), given["tok_params"].max_input_tokens
        return VLLMValidationError(
            f"The input at index {index} {f'has {length}' if length else 'is too long'}, and this "
            f"model's maximum context length is {limit:,} tokens. Shorten it, or set "
            "truncate_prompt_tokens to -1 to keep only what fits.",
            parameter=error.parameter,
        )

    def render(self, numbered: tuple[int, dict[str, Any]]) -> object:
        try:
            return self._processor.render(numbered[1])
        except VLLMValidationError as error:
            raise self._explained(error, *numbered) from None

    def render_async(self, given: dict[str, Any], *more: object) -> Awaitable[object]:
        """Numbers and renders an input. vLLM makes these calls in order, before awaiting any."""
        index = next(self._indices)

        async def render() -> object:
            try:
                return await self._processor.render_async(given, *more)
            except VLLMValidationError as error:
                raise await asyncio.to_thread(self._explained, error, index, given) from None

        return render()
