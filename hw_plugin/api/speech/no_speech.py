"""Tells a transcript from what Whisper makes up for sound that has no speech in it."""

from __future__ import annotations

import math
import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import numpy as np
from vllm import SamplingParams

if TYPE_CHECKING:
    from vllm.outputs import CompletionOutput, RequestOutput

# What it makes up is mostly no longer than this: "you", "Thank you."
_SHORT_CHARACTERS = 40
# A text is doubted if its tokens' mean log-probability is lower. The second is Whisper's own limit.
_DOUBTFUL_IF_SHORT, _DOUBTFUL = -0.6, -1.0
_NO_SPEECH = 0.6  # Whisper's own too. By itself it would also condemn a quiet "Good morning."
# Whisper learned from subtitles, which note pauses and noises in brackets.
_ONLY_NOTES = re.compile(r"\s*(([\[(*][^\[\]()*]*[\])*])\s*)*")
_NOTE_OF_SILENCE = re.compile(
    r"\s?[\[(*]\s*(blank[_ ]audio|silence|silent|pause|no (audio|sound|speech))\s*[\])*]", re.I
)


def without_notes(text: str) -> str:
    return _NOTE_OF_SILENCE.sub("", text)


class CheckedClient:
    """Stands for the engine's client while vLLM transcribes one chunk, and blanks what is made up.

    It must come between the two, since vLLM answers a doubtful text by sampling a wilder one.
    """

    def __init__(self, serving: Any, samples: np.ndarray, is_long: bool) -> None:
        """`is_long` says that the recording has more than this chunk."""
        self._serving, self._samples, self._is_long = serving, samples, is_long
        self._first: list[RequestOutput] = []
        self._end = serving.tokenizer.eos_token_id  # Every later token is a mark or a time.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._serving.engine_client, name)

    def generate(
        self, prompt: object, params: SamplingParams, request_id: str, **options: Any
    ) -> AsyncIterator[RequestOutput]:
        generate = self._serving.engine_client.generate
        # A single token is the choice of a language, or a step of a beam search.
        if params.max_tokens == 1 or (self._first and self._may_retry(params)):
            return generate(prompt, params, request_id, **options)
        if self._first:
            return self._again()
        params = params.clone()
        params.logprobs = params.logprobs or 0
        return self._checked(generate(prompt, params, request_id, **options), request_id, options)

    def _may_retry(self, params: SamplingParams) -> bool:
        """vLLM retries a part of a long recording only if it loops, and keeps no last resort.

        It cannot tell that this chunk is such a part. Only releases that retry have this module.
        """
        from vllm.entrypoints.speech_to_text.base.temperature_fallback import needs_fallback

        size = self._serving.model_config.get_vocab_size()
        loops = needs_fallback(self._first[-1].outputs[0], size, long_form=True)
        return not self._is_long or (loops and params.temperature < 1)

    async def _again(self) -> AsyncIterator[RequestOutput]:
        for result in self._first:
            yield result

    async def _no_speech_probability(self, request_id: str, options: dict[str, Any]) -> float:
        """It takes another pass of the encoder."""
        serving = self._serving
        # The token's own name differs between checkpoints.
        token = serving.tokenizer.convert_tokens_to_ids("<|notimestamps|>") - 1
        prompt = serving.model_cls.get_language_detection_prompt(self._samples, serving.asr_config)
        params = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=[token], logprobs=0)
        results = serving.engine_client.generate(prompt, params, f"{request_id}-speech", **options)
        return math.exp([result async for result in results][-1].outputs[0].cumulative_logprob)

    def _text(self, parts: list[CompletionOutput]) -> str:
        tokens = [token for part in parts for token in part.token_ids if token < self._end]
        return self._serving.tokenizer.decode(tokens)

    def _is_doubtful(self, parts: list[CompletionOutput], text: str) -> bool:
        steps: Any = (
            pair
            for part in parts
            for pair in zip(part.token_ids, part.logprobs or (), strict=False)
        )
        mean = np.mean([scores[token].logprob for token, scores in steps if token <= self._end])
        return bool(mean < (_DOUBTFUL_IF_SHORT if len(text) <= _SHORT_CHARACTERS else _DOUBTFUL))

    async def _checked(
        self, results: Any, request_id: str, options: dict[str, Any]
    ) -> AsyncIterator[RequestOutput]:
        """A stream is held back until it is too long to doubt."""
        held: list[RequestOutput] = []
        async with aclosing(results):
            async for result in results:
                held.append(result)
                text = self._text(parts := [each.outputs[0] for each in held])
                if result.finished and (
                    _ONLY_NOTES.fullmatch(text)
                    or (
                        self._is_doubtful(parts, text)
                        and await self._no_speech_probability(request_id, options) > _NO_SPEECH
                    )
                ):
                    last, held = parts[-1], [result]
                    last.text, last.token_ids, last.cumulative_logprob = "", [self._end], 0.0
                if len(text) > _SHORT_CHARACTERS:
                    break
            self._first = held
            for result in held:
                yield result
            async for result in results:
                yield result
