from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi import FastAPI

hijack = Hijack(
    "speech_formats",
    summary="Answers `response_format=text` with plain text, and `srt` and `vtt` with subtitles.",
    reason="vLLM's audio routes answer `text` with JSON, and refuse the other two.",
    retire_when="vLLM returns all three as OpenAI's API does.",
)

_SPEECH = "vllm.entrypoints.speech_to_text"
hijack.relies_on(f"{_SPEECH}.transcription.api_router:create_transcriptions")
hijack.relies_on(f"{_SPEECH}.translation.api_router:create_translations")


@hijack.around(
    f"{_SPEECH}.factories:register_speech_to_text_api_routers", signature="(app, supported_tasks)"
)
def register_routers(proceed: Proceed, *, app: FastAPI, supported_tasks: tuple[str, ...]) -> None:
    if "transcription" in supported_tasks:
        from hw_plugin.serving import speech_formats

        # The first route to match a path is the one that answers.
        app.include_router(speech_formats.router)
    proceed()
