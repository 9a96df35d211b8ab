"""A whole recording's transcript, from those of its chunks."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from vllm.exceptions import VLLMValidationError

from hw_plugin.api.speech import decoding, seams, streams, words
from hw_plugin.api.speech.chunks import Chunk, Chunker
from hw_plugin.api.speech.listener import Listener, Refused
from hw_plugin.api.speech.no_speech import without_notes

# The most chunks of one recording that are in memory. The engine decodes them side by side.
_AT_ONCE = 16


class _Heard(NamedTuple):
    text: str
    segments: list[Any]
    words: list[Any]


def _wants_words(request: Any) -> bool:
    return "word" in getattr(request, "timestamp_granularities", ())


async def _hear(listener: Listener, chunk: Chunk) -> _Heard:
    if listener.request.response_format != "verbose_json":
        text = without_notes((await listener.transcribe(chunk.samples)).text)
        if text.strip():
            listener.keep_language()
        return _Heard(text, [], [])
    segments, timed = await seams.segments_of(listener, chunk.samples), []
    text = listener.separator.join(segment.text for segment in segments)
    if _wants_words(listener.request):
        timed = await words.words_of(listener, chunk.samples, "".join(s.text for s in segments))
    for each in (*segments, *timed):
        each.start, each.end = (round(time + chunk.start, 3) for time in (each.start, each.end))
    for segment in segments:
        segment.seek = int(chunk.start)
    return _Heard(text, segments, timed)


async def _hear_all(listener: Listener, chunks: AsyncIterator[Chunk]) -> list[_Heard]:
    running: deque[asyncio.Task[_Heard]] = deque()
    heard = []
    try:
        async for chunk in chunks:
            running.append(asyncio.create_task(_hear(listener, chunk)))
            if len(running) == _AT_ONCE or not listener.request.language:
                heard.append(await running.popleft())
        while running:
            heard.append(await running.popleft())
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
    return [each for each in heard if each.text.strip()]


def _reply(listener: Listener, kind: Any, heard: list[_Heard], seconds: float) -> object:
    """`kind` is vLLM's class for it, which takes only some of these fields."""
    segments = [segment for each in heard for segment in each.segments]
    for number, segment in enumerate(segments):
        segment.id, segment.end = number, min(segment.end, seconds)
    fields = {
        "text": listener.separator.join(each.text for each in heard),
        "usage": {"type": "duration", "seconds": math.ceil(seconds)},
        "language": listener.language,
        "duration": seconds,
        "segments": segments,
        "words": [w for each in heard for w in each.words]
        if _wants_words(listener.request)
        else None,
    }
    return kind(**{name: value for name, value in fields.items() if name in kind.model_fields})


async def _transcribe(listener: Listener, file: BinaryIO, kind: type) -> object:
    request, serving = listener.request, listener.serving
    if _wants_words(request) and request.response_format != "verbose_json":
        message = "The times of words need response_format verbose_json."
        raise VLLMValidationError(message, parameter="timestamp_granularities")
    chunker = Chunker(
        decoding.samples(file, listener.rate), listener.rate, serving.asr_config.max_audio_clip_s
    )
    if not (first := await asyncio.to_thread(chunker.next)):
        # vLLM still checks the request, on a moment of silence.
        silence, language = np.zeros(listener.rate, np.float32), request.language or "en"
        await listener.transcribe(
            silence, language=language, max_completion_tokens=1, temperature=1
        )

    listener.is_long = chunker.has_more

    async def chunks() -> AsyncIterator[Chunk]:
        chunk = first
        while chunk:
            yield chunk
            chunk = await asyncio.to_thread(chunker.next)

    if request.stream:
        return await streams.begin(listener, chunks())
    heard = await _hear_all(listener, chunks())
    return _reply(listener, kind, heard, chunker.seconds)


async def transcribe(listener: Listener, file: BinaryIO, kind: type) -> object:
    """What vLLM's handler would return: a reply of that `kind`, a stream, or an error."""
    try:
        return await _transcribe(listener, file, kind)
    except Refused as refusal:
        return refusal.args[0]
