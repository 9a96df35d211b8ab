"""Reads what a request asks of Whisper, and refuses what Whisper cannot do."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from vllm.entrypoints.serve.engine.types import SpeechToTextRequest

    from hw_plugin.features.speech.prompts import Prompts

# Fields of OpenAI's other models and of vLLM's, which would otherwise be ignored.
_UNSUPPORTED = re.compile(
    r"include(\[|$)|known_speaker_|transcript_mode|chunking_strategy\[(?!type)"
)


def _listed(request: SpeechToTextRequest, name: str) -> list[str]:
    """Returns a list that vLLM does not know, from a form or from a batch's JSON."""
    extra = request.model_extra or {}
    found = extra.get(f"{name}[]") or extra.get(name) or []
    return [*map(str, found if isinstance(found, list) else [found])]


def hotwords(request: SpeechToTextRequest) -> str:
    """Returns vLLM's `hotwords` and OpenAI's `keywords` as one text."""
    return ", ".join(filter(None, [request.hotwords, *_listed(request, "keywords")]))


def languages(request: SpeechToTextRequest, prompts: Prompts) -> list[str]:
    """Returns the languages that the recording may be in."""
    named = [request.language] if request.language else _listed(request, "languages")
    for code in named:
        if code not in prompts.languages:
            known = ", ".join(sorted(prompts.languages))
            message = f"Unsupported language: {code!r}. This model knows: {known}."
            raise VLLMValidationError(message, parameter="language")
    return [*dict.fromkeys(named or prompts.languages)]


def wants_words(request: SpeechToTextRequest) -> bool:
    return "word" in getattr(request, "timestamp_granularities", ())


def check(request: SpeechToTextRequest, task: str, prompts: Prompts) -> None:
    def refuse(parameter: str, message: str) -> None:
        raise VLLMValidationError(message, parameter=parameter)

    kind = request.response_format
    for name, value in request:
        if value and _UNSUPPORTED.match(name):
            refuse(name, f"Whisper does not support {name}.")
    if kind not in ("json", "text", "verbose_json"):
        refuse("response_format", f"Whisper cannot give {kind} here. Use json or verbose_json.")
    if request.stream and kind == "verbose_json":
        refuse("stream", "verbose_json cannot be streamed.")
    if request.stream and request.use_beam_search:
        refuse("stream", "A beam search cannot be streamed.")
    if wants_words(request) and kind != "verbose_json":
        refuse("timestamp_granularities", "The times of words need response_format verbose_json.")
    if task == "translate" and not prompts.is_multilingual:
        refuse("model", "This checkpoint knows only English, so it cannot translate.")
    if request.to_language not in (None, "", "en" if task == "translate" else request.language):
        refuse("to_language", "Whisper translates only to English, on /v1/audio/translations.")
