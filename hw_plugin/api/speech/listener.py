"""Has vLLM transcribe one chunk of a request's audio."""

from __future__ import annotations

import copy
import io
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.speech_to_text.base.serving import asr_inter_chunk_separator

from hw_plugin.api.speech.no_speech import CheckedClient


class Refused(Exception):
    """vLLM has answered with an error, which is the argument."""


class Listener:
    def __init__(self, handle: Callable[..., Awaitable[Any]], serving: Any, request: Any) -> None:
        """`handle` is vLLM's handler, which takes a `serving`, a file's bytes and a request."""
        self._handle, self.serving, self.request = handle, serving, request
        self.rate = int(serving.asr_config.sample_rate)
        self.is_long = False  # Whether the recording goes on after its first chunk.
        self.language: str | None = None  # Of the latest chunk, as vLLM checked or detected it.

    async def transcribe(self, samples: np.ndarray, **changes: object) -> Any:
        import soundfile  # Late, since it comes with the audio extra.

        soundfile.write(file := io.BytesIO(), samples, self.rate, "FLOAT", format="WAV")
        serving, request = copy.copy(self.serving), self.request.model_copy(update=changes)
        serving.engine_client = CheckedClient(self.serving, samples, self.is_long)
        reply = await self._handle(serving, file.getvalue(), request)
        if isinstance(reply, ErrorResponse):
            raise Refused(reply)
        self.language = request.language
        return reply

    def keep_language(self) -> None:
        """Call it once a chunk has had speech. Until then, each chunk's language is detected."""
        self.request.language = self.language

    @property
    def separator(self) -> str:
        return asr_inter_chunk_separator(self.language, self.serving.model_cls.no_space_languages)
