"""A whole recording's transcript, from those of its chunks."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, closing
from typing import Any, BinaryIO, NamedTuple

from fastapi import Request
from pydantic import BaseModel
from vllm.entrypoints.generate.base.protocol import RequestResponseMetadata
from vllm.entrypoints.serve.engine.types import SpeechToTextRequest
from vllm.entrypoints.speech_to_text.base.serving import SpeechToTextBaseServing

from hw_plugin.features.speech import seams, streams, words
from hw_plugin.features.speech.chunks import Chunk, halves
from hw_plugin.features.speech.listener import Listener
from hw_plugin.features.speech.no_speech import without_notes
from hw_plugin.features.speech.options import wants_words
from hw_plugin.features.speech.reader import Reader

# The most chunks of one recording that are in memory. The engine decodes them side by side.
_AT_ONCE = 16
_UNSPLIT_SECONDS = 10  # If so little fills every position, Whisper is repeating itself.


class _Heard(NamedTuple):
    text: str
    segments: list[Any]
    words: list[Any]


def _joined(listener: Listener, parts: Iterable[str]) -> str:
    text = ""
    for part in parts:
        text += listener.separator(text, part) + part
    return text


async def _hear(listener: Listener, chunk: Chunk) -> list[_Heard]:
    if not (written := await listener.transcribe(chunk.samples)):
        return []
    # In some scripts, half a minute of speech is more tokens than Whisper can write.
    seconds = len(chunk.samples) / listener.rate
    if listener.is_out_of_positions(written) and seconds > _UNSPLIT_SECONDS:
        parts = halves(chunk, listener.rate)
        return [each for part in parts for each in await _hear(listener, part)]
    if listener.request.response_format != "verbose_json":
        return [_Heard(without_notes(written.text), [], [])]
    segments, timed = await seams.segments_of(listener, chunk.samples, written), []
    text = _joined(listener, (segment.text for segment in segments))
    if wants_words(listener.request):
        timed = await words.words_of(listener, chunk.samples, text)
    for each in (*segments, *timed):
        each.start, each.end = (round(time + chunk.start, 3) for time in (each.start, each.end))
    for segment in segments:
        segment.seek = int(chunk.start)
    return [_Heard(text, segments, timed)]


async def _hear_track(listener: Listener, chunks: AsyncIterator[Chunk]) -> list[_Heard]:
    running: deque[asyncio.Task[list[_Heard]]] = deque()
    heard = []
    try:
        async for chunk in chunks:
            listener.is_long |= not chunk.is_last
            running.append(asyncio.create_task(_hear(listener, chunk)))
            if len(running) == _AT_ONCE or not listener.knows_language:
                heard += await running.popleft()
        while running:
            heard += await running.popleft()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return [each for each in heard if each.text.strip()]


async def _reply(listener: Listener, reader: Reader, kind: type[BaseModel]) -> BaseModel:
    """Transcribes the first track with speech into a `kind`, vLLM's class for the reply."""
    heard: list[_Heard] = []
    async for chunks in reader.tracks():
        if heard := await _hear_track(listener, chunks):
            break
    segments = [segment for each in heard for segment in each.segments]
    for number, segment in enumerate(segments):
        segment.id, segment.end = number, min(segment.end, reader.seconds)
    timed = [word for each in heard for word in each.words]
    fields = {
        "text": _joined(listener, (each.text for each in heard)),
        "usage": {"type": "duration", "seconds": math.ceil(reader.seconds)},
        "language": listener.language,
        "duration": reader.seconds,
        "segments": segments,
        "words": timed if wants_words(listener.request) else None,
    }
    return kind(**{name: value for name, value in fields.items() if name in kind.model_fields})


async def transcribe(
    serving: SpeechToTextBaseServing,
    request: SpeechToTextRequest,
    raw_request: Request | None,
    file: BinaryIO,
    kind: type[BaseModel],
) -> object:
    """Returns what vLLM's handler would: a reply of that `kind`, a stream, or an error."""
    config = serving.asr_config
    assert config.max_audio_clip_s
    reader = Reader(
        file, int(config.sample_rate), config.max_audio_clip_s, serving._preprocess_executor
    )
    with ExitStack() as cleanup:
        cleanup.enter_context(closing(reader))
        if error := await serving._check_model(request):
            return error
        serving._preflight()
        listener = Listener(serving, request, raw_request)
        metadata = RequestResponseMetadata(request_id=listener.engine.request_id)
        if raw_request:
            raw_request.state.request_metadata = metadata
        if not request.stream:
            return await _reply(listener, reader, kind)
        cleanup.pop_all()  # The stream outlives this call, and closes the reader itself.
        return await streams.begin(listener, reader, metadata)
