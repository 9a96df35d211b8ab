from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi import FastAPI
    from vllm.entrypoints.serve.engine.types import SpeechToTextRequest
    from vllm.entrypoints.speech_to_text.base.serving import SpeechToTextBaseServing
    from vllm.logprobs import Logprob

hijack = Hijack(
    "transcripts",
    summary="Cuts long audio at pauses, transcribes what Whisper leaves at a chunk's end, and "
    "answers `response_format` `text`, `srt` and `vtt` in those formats.",
    reason="vLLM cuts within a second of 30 s, often inside a word, and loses a chunk's unfinished "
    "sentence. It answers `text` with JSON, and refuses subtitles.",
    retire_when="vLLM resumes from Whisper's last timestamp, and has all of OpenAI's formats.",
)

_SPEECH = "vllm.entrypoints.speech_to_text"
_SERVING = f"{_SPEECH}.base.serving:SpeechToTextBaseServing"
hijack.relies_on(
    f"{_SERVING}._decode_and_chunk_speech_async",
    f"{_SPEECH}.transcription.api_router:create_transcriptions",
    f"{_SPEECH}.translation.api_router:create_translations",
)


@hijack.around(
    f"{_SPEECH}.factories:register_speech_to_text_api_routers", signature="(app, supported_tasks)"
)
def register_routers(proceed: Proceed, *, app: FastAPI, supported_tasks: tuple[str, ...]) -> None:
    if "transcription" in supported_tasks:
        from hw_plugin.api import speech_formats

        # The first route to match a path is the one that answers.
        app.include_router(speech_formats.router)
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
    f"{_SERVING}._get_verbose_segments",
    signature="(self, tokens, log_probs, request, segment_class, start_time=...)",
)
def get_verbose_segments(
    proceed: Proceed,
    serving: SpeechToTextBaseServing,
    *,
    tokens: tuple[int, ...],
    log_probs: Sequence[dict[int, Logprob]],
    start_time: float,
) -> object:
    from hw_plugin.api import speech_seams

    return speech_seams.segments_of_chunk(proceed, serving, tokens, log_probs, start_time)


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
) -> object:
    from hw_plugin.api import speech_seams

    if request.response_format != "verbose_json":
        return await proceed()
    return await speech_seams.transcribe_whole(proceed, serving, audio_data)
