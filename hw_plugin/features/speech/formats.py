"""Audio routes that stand ahead of vLLM's, and turn its replies into OpenAI's formats."""

import html
import io
import json
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.responses import StreamingResponse
from vllm.entrypoints.speech_to_text.transcription.api_router import create_transcriptions
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.entrypoints.speech_to_text.translation.api_router import create_translations
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationRequest
from vllm.exceptions import VLLMValidationError

from hw_plugin.features.speech import events

router = APIRouter(include_in_schema=False)

Segments = Iterable[Mapping[str, Any]]


def is_whisper(serving: Any) -> bool:
    return serving is not None and serving.model_config.hf_config.model_type == "whisper"


def _time(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return (
        f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
    )


def _cues(segments: Segments, decimal_mark: str) -> Iterator[tuple[str, str]]:
    """Yields each cue's times and its text, on one line since a blank line would end the cue."""
    for segment in segments:
        if text := " ".join(segment["text"].split()):
            yield " --> ".join(_time(segment[key], decimal_mark) for key in ("start", "end")), text


def srt(segments: Segments) -> str:
    # SubRip has no escapes, so an arrow in the text is broken up to keep it from reading as times.
    return "".join(
        f"{number}\n{times}\n{text.replace('-->', '-- >')}\n\n"
        for number, (times, text) in enumerate(_cues(segments, ","), 1)
    )


def vtt(segments: Segments) -> str:
    cues = (
        f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, ".")
    )
    return "WEBVTT\n\n" + "".join(cues)


_SUBTITLES = {"srt": (srt, "text/plain"), "vtt": (vtt, "text/vtt")}


async def _answer(
    vllm_route: Callable[..., Awaitable[Response | None]],
    raw_request: Request,
    request: TranscriptionRequest | TranslationRequest,
) -> Response | None:
    kind, state = request.response_format, raw_request.app.state
    if is_whisper(state.openai_serving_transcription):
        # vLLM would read it all into memory. It gets an empty file, and the copy outlives the form.
        request.file.file.rollover()  # type: ignore[attr-defined]
        request.file.file.flush()
        raw_request.state.recording = os.fdopen(os.dup(request.file.file.fileno()), "rb")
        request.file = UploadFile(io.BytesIO())
    if kind in _SUBTITLES:
        if request.stream:
            raise VLLMValidationError(f"{kind} cannot be streamed.", parameter="stream")
        model = state.openai_serving_transcription.model_cls
        if not model.supports_segment_timestamp:
            message = f"This model gives no timestamps, which {kind} needs. Use json or text."
            raise VLLMValidationError(message, parameter="response_format")
        request.response_format = "verbose_json"
    reply = await vllm_route(raw_request=raw_request, request=request)
    # vLLM's stream of diarized_json has OpenAI's events already.
    if isinstance(reply, StreamingResponse) and kind != "diarized_json":
        reply.body_iterator = events.with_openai_fields(reply.body_iterator)  # type: ignore[arg-type]
    # If the client has left, there is no reply or an empty one.
    if reply is None or reply.status_code != 200 or request.stream or not reply.body:
        return reply
    if kind in _SUBTITLES:
        write, media_type = _SUBTITLES[kind]
        return Response(write(json.loads(bytes(reply.body))["segments"]), media_type=media_type)
    if kind == "text":
        text = json.loads(bytes(reply.body))["text"].strip()
        return Response(f"{text}\n", media_type="text/plain")
    return reply


@router.post("/v1/audio/transcriptions", response_model=None)
async def transcriptions(
    raw_request: Request, request: Annotated[TranscriptionRequest, Form()]
) -> Response | None:
    return await _answer(create_transcriptions, raw_request, request)


@router.post("/v1/audio/translations", response_model=None)
async def translations(
    raw_request: Request, request: Annotated[TranslationRequest, Form()]
) -> Response | None:
    return await _answer(create_translations, raw_request, request)
