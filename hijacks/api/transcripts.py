from __future__ import annotations

import io
from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi import FastAPI, Request
    from pydantic import BaseModel
    from vllm.entrypoints.serve.engine.types import SpeechToTextRequest
    from vllm.entrypoints.speech_to_text.base.serving import SpeechToTextBaseServing

hijack = Hijack(
    "transcripts",
    summary="Takes hours of audio in bounded memory, cuts it at pauses, leaves out its silences, "
    "transcribes what Whisper leaves at a chunk's end, times words, gives Whisper hotwords and all "
    "its languages, and answers in OpenAI's formats: `text`, `srt`, `vtt` and streamed events.",
    reason="vLLM holds a recording whole, cuts it within a second of 30 s, often inside a word, "
    "and loses a chunk's unfinished sentence. It keeps what Whisper invents for silence, has no "
    "times for words, ignores hotwords, lets a prompt crowd out the transcript, answers `text` "
    "with JSON, and refuses subtitles.",
    retire_when="vLLM detects silence, resumes from Whisper's last timestamp, and has all of "
    "OpenAI's formats.",
)

_SPEECH = "vllm.entrypoints.speech_to_text"
_SERVING = f"{_SPEECH}.base.serving:SpeechToTextBaseServing"
hijack.relies_on(
    f"{_SPEECH}.transcription.api_router:create_transcriptions",
    f"{_SPEECH}.translation.api_router:create_translations",
    f"{_SERVING}._base_request_id",
    f"{_SERVING}._check_model",
    f"{_SERVING}._get_data_parallel_rank",
    f"{_SERVING}._get_trace_headers",
    f"{_SERVING}._get_verbose_segments",
    f"{_SERVING}._log_inputs",
    f"{_SERVING}._preflight",
    f"{_SERVING}._preprocess_executor",
)


@hijack.around(
    f"{_SPEECH}.factories:register_speech_to_text_api_routers", signature="(app, supported_tasks)"
)
def register_routers(proceed: Proceed, *, app: FastAPI, supported_tasks: tuple[str, ...]) -> None:
    if "transcription" in supported_tasks:
        from hw_plugin.features.speech import formats

        # The first route to match a path is the one that answers.
        app.include_router(formats.router)
    proceed()


@hijack.around(
    "vllm.multimodal.audio:split_audio",
    signature="(audio_data, sample_rate, max_clip_duration_s, overlap_duration_s, "
    "min_energy_window_size)",
)
def split_audio(
    proceed: Proceed,
    *,
    sample_rate: int,
    max_clip_duration_s: float,
    overlap_duration_s: float,
    min_energy_window_size: int,
) -> object:
    # The "overlap" is only how far back vLLM looks for a quiet window. A quarter of a chunk usually
    # holds a pause, and a quarter of a second is longer than the silence inside a word.
    return proceed(
        overlap_duration_s=max(overlap_duration_s, max_clip_duration_s / 4),
        min_energy_window_size=max(min_energy_window_size, sample_rate // 4),
    )


@hijack.around(
    f"{_SERVING}._create_speech_to_text",
    signature="async (self, audio_data, request, raw_request, response_class, "
    "stream_generator_method)",
)
async def create_speech_to_text(
    proceed: Proceed,
    serving: SpeechToTextBaseServing,
    *,
    audio_data: bytes,
    request: SpeechToTextRequest,
    raw_request: Request | None,
    response_class: type[BaseModel],
) -> object:
    from hw_plugin.features.speech import formats, recordings

    if not formats.is_whisper(serving):
        return await proceed()
    # An upload is still on disk. `vllm run-batch` has only the bytes.
    file = getattr(raw_request and raw_request.state, "recording", None) or io.BytesIO(audio_data)
    return await recordings.transcribe(serving, request, raw_request, file, response_class)
