"""Transcribes one chunk of a request's audio."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from fastapi import Request
from vllm import CompletionOutput, SamplingParams
from vllm.entrypoints.serve.engine.types import SpeechToTextRequest
from vllm.entrypoints.serve.utils.api_utils import get_max_tokens
from vllm.entrypoints.speech_to_text.base.serving import (
    SpeechToTextBaseServing,
    asr_inter_chunk_separator,
)
from vllm.sampling_params import BeamSearchParams

from hw_plugin.config import releases
from hw_plugin.features.speech import no_speech, options
from hw_plugin.features.speech.engine import Engine
from hw_plugin.features.speech.prompts import Prompts

# Whisper's own, for a greedy transcript that loops or is unlikely.
_RETRY_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0


@dataclass
class Transcript:
    """What the decoder has written for one chunk."""

    language: str
    temperature: float
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None


class Listener:
    def __init__(
        self,
        serving: SpeechToTextBaseServing,
        request: SpeechToTextRequest,
        raw_request: Request | None,
    ) -> None:
        """Refuses a bad request at once, before any of its audio is read."""
        self.serving, self.request, self.engine = serving, request, Engine(serving, raw_request)
        self.rate = int(serving.asr_config.sample_rate)
        self.prompts = Prompts(serving.tokenizer, serving.model_config)
        options.check(request, serving.task_type, self.prompts)
        self._languages = options.languages(request, self.prompts)
        self._context = self.prompts.context(options.hotwords(request), request.prompt)
        self._positions = serving.model_config.max_model_len
        self.max_tokens = get_max_tokens(
            self._positions, request.max_completion_tokens, 0, serving.default_sampling_params
        )
        self._params(self.max_tokens, request.temperature)  # Making them checks them.
        self.is_long = False  # Whether the recording goes on after its first chunk.
        self.is_cut_short = False  # Whether any chunk has run out of tokens.
        self.prompt_tokens = self.completion_tokens = 0

    @property
    def knows_language(self) -> bool:
        """Whether the language is settled. Until then, it is detected for each chunk."""
        return len(self._languages) == 1

    @property
    def language(self) -> str:
        return self._languages[0]

    def separator(self, before: str, after: str) -> str:
        """Returns what goes between two parts of the transcript."""
        if not before or after[:1].isspace():
            return ""
        return asr_inter_chunk_separator(self.language, self.serving.model_cls.no_space_languages)

    def _params(self, max_tokens: int, temperature: float) -> SamplingParams | BeamSearchParams:
        request, defaults = self.request, self.serving.default_sampling_params
        if request.use_beam_search:
            return request.to_beam_search_params(max_tokens, defaults)
        if temperature != request.temperature:  # A greedy request's answer must not vary.
            changes = {"temperature": temperature, "seed": request.seed or 0}
            request = request.model_copy(update=changes)
        params = request.to_sampling_params(max_tokens, defaults)
        params.logprobs, params.detokenize = 0, False
        return params

    async def _detect_language(self, samples: np.ndarray) -> str:
        if self.knows_language:
            return self.language
        codes = {self.prompts.languages[code]: code for code in self._languages}
        return codes[(await self.engine.choose(samples, self.prompts.first, [*codes]))[0]]

    async def _continue(
        self, samples: np.ndarray, written: Transcript, context: list[int]
    ) -> AsyncGenerator[None, None]:
        """Adds to a transcript until it ends or runs out of tokens, and yields as it grows."""
        serving, with_times = self.serving, self.request.response_format == "verbose_json"
        start = self.prompts.start(written.language, serving.task_type, with_times)
        prompt = [*context, *start, *written.tokens]
        room = min(self.max_tokens - len(written.tokens), self._positions - len(prompt))
        heard = serving.model_cls.get_num_audio_tokens(
            len(samples) / self.rate, serving.asr_config, serving.model_config
        )
        self.prompt_tokens += len(prompt) + (heard or 0)
        outputs = self.engine.generate(samples, prompt, self._params(room, written.temperature))
        async with aclosing(outputs):
            async for output in outputs:
                steps: Any = zip(output.token_ids, output.logprobs or (), strict=False)
                written.logprobs += [scores[token].logprob for token, scores in steps]
                written.tokens += output.token_ids
                written.text = self.prompts.decode(written.tokens)
                written.finish_reason = output.finish_reason
                self.completion_tokens += len(output.token_ids)
                yield

    def is_out_of_positions(self, written: Transcript) -> bool:
        """Whether a transcript was cut short by the model's limit, and not by the client's."""
        return written.finish_reason == "length" and len(written.tokens) < self.max_tokens

    async def _write(self, samples: np.ndarray, written: Transcript) -> AsyncGenerator[None, None]:
        """Fills in a transcript, and yields as it grows. The prompt never costs it any words."""
        async with aclosing(self._continue(samples, written, self._context)) as steps:
            async for _ in steps:
                yield
        if not self._context:
            return
        if not written.text.strip():  # Whisper may take the speech for what the prompt has said.
            written.tokens, written.logprobs = [], []
        elif not self.is_out_of_positions(written):
            return
        async with aclosing(self._continue(samples, written, [])) as steps:
            async for _ in steps:
                yield

    async def _attempt(self, samples: np.ndarray, language: str, temperature: float) -> Transcript:
        written = Transcript(language, temperature)
        async for _ in self._write(samples, written):
            pass
        return written

    def _is_doubtful(self, written: Transcript) -> bool:
        steps = zip(written.tokens, written.logprobs, strict=True)
        logprobs = [logprob for token, logprob in steps if token <= self.prompts.end]
        return no_speech.is_doubtful(written.text, self.prompts.spoken(written.tokens), logprobs)

    def _says_little(self, written: Transcript) -> bool:
        return no_speech.says_little(self.prompts.spoken(written.tokens), self._context)

    async def _no_speech_probability(self, samples: np.ndarray) -> float:
        _, logprob = await self.engine.choose(samples, self.prompts.first, [self.prompts.no_speech])
        return math.exp(logprob)

    async def _is_made_up(self, samples: np.ndarray, written: Transcript) -> bool:
        if no_speech.is_only_notes(written.text):
            return True
        is_rare = written.language not in self.serving.model_cls.supported_languages
        if is_rare and not self.knows_language and self._says_little(written):
            return await self._no_speech_probability(samples) > no_speech.NO_SPEECH_IF_RARE
        is_doubtful = self._is_doubtful(written)
        if not (is_doubtful or (self._context and self._says_little(written))):
            return False
        if await self._no_speech_probability(samples) <= no_speech.NO_SPEECH:
            return False
        if is_doubtful:
            return True
        # The confidence may have come from the context alone.
        unprompted = Transcript(written.language, written.temperature)
        async for _ in self._continue(samples, unprompted, []):
            pass
        return self._is_doubtful(unprompted)

    def _needs_retry(self, written: Transcript) -> bool:
        output = CompletionOutput(0, written.text, written.tokens, sum(written.logprobs), None)
        size = self.serving.model_config.get_vocab_size()
        return releases.transcript_needs_retry(output, size, self.is_long)

    async def transcribe(self, samples: np.ndarray) -> Transcript | None:
        """Returns the chunk's transcript, or None if it has no speech."""
        request, language = self.request, await self._detect_language(samples)
        written = await self._attempt(samples, language, request.temperature)
        # This comes first, since a retry would answer a doubtful text with a wilder one.
        if await self._is_made_up(samples, written):
            return None
        self._languages = [language]
        is_greedy = not (request.temperature or request.use_beam_search)
        if is_greedy and self.serving.task_type == "transcribe" and self._needs_retry(written):
            for temperature in _RETRY_TEMPERATURES:
                again = await self._attempt(samples, language, temperature)
                if again.text.strip() and not self._needs_retry(again):
                    return again
        return written

    async def stream(self, samples: np.ndarray) -> AsyncGenerator[str, None]:
        """Yields the chunk's text in pieces, once it cannot have been made up."""
        written = Transcript(await self._detect_language(samples), self.request.temperature)
        sent = 0
        async with aclosing(self._write(samples, written)) as steps:
            async for _ in steps:
                piece = no_speech.settled(written.text)[sent:]
                if piece and not self._says_little(written):
                    self._languages, sent = [written.language], sent + len(piece)
                    yield piece
        if sent or not await self._is_made_up(samples, written):
            self._languages = [written.language]
            self.is_cut_short |= written.finish_reason == "length"
            if piece := no_speech.without_notes(written.text)[sent:]:
                yield piece
