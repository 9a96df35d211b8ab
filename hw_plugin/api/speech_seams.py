"""Recovers the speech at the end of a chunk of audio, in a transcript with timestamps.

Whisper writes each segment as `<|start|> text <|end|>`. If its output for a chunk ends in any other
way, it has not finished, and it expects another pass from the last segment's end. vLLM transcribes
the chunks side by side, and drops all that follows their last whole segment. Here each unfinished
end gets that second pass, and any text that is still left open becomes a segment too.
"""

import io
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.speech_to_text.base.serving import (
    SpeechToTextBaseServing,
    SpeechToTextSegment,
    asr_inter_chunk_separator,
)
from vllm.logprobs import Logprob

# Whisper invents words for audio that is shorter than a word.
_SHORTEST_SECONDS = 0.3
# A token for each 20 ms of a chunk of 30 s. They follow all the tokens of text.
_TIMESTAMPS = 1500

# For the request in this task: each unfinished chunk's start, and the time to resume it from.
_unfinished: ContextVar[dict[float, float]] = ContextVar("unfinished_chunks")


def segments_of_chunk(
    parse: Callable[..., list[SpeechToTextSegment]],
    serving: SpeechToTextBaseServing,
    tokens: tuple[int, ...],
    log_probs: Sequence[dict[int, Logprob]],
    start: float,
) -> list[SpeechToTextSegment]:
    """`parse` is vLLM's own reader of segments. Notes the chunk if it needs a second pass."""
    first_time = serving.tokenizer.encode("<|0.00|>", add_special_tokens=False)[0]
    last_time = first_time + _TIMESTAMPS
    # Without this token, the output reached the client's limit, which a second pass would evade.
    stopped = tokens[-1] == serving.tokenizer.eos_token_id
    tokens = tokens[:-1] if stopped else tokens
    if all(token >= first_time for token in tokens):
        return []
    if tokens[-1] < first_time:
        log_probs = [*log_probs[: len(tokens)], {last_time: Logprob(0.0)}]
        segments = parse(tokens=(*tokens, last_time), log_probs=log_probs)
        resume = segments[-1].start
    else:
        segments = parse()
        if tokens[-2] < first_time:
            return segments
        resume = segments[-1].end
    if stopped and resume > start:
        _unfinished.get({})[start] = resume
    return segments


async def transcribe_whole(
    transcribe: Callable[..., Awaitable[Any]], serving: SpeechToTextBaseServing, audio: bytes
) -> object:
    """`transcribe` is vLLM's handler of the request, and gives its `verbose_json` reply."""
    unfinished: dict[float, float] = {}
    _unfinished.set(unfinished)
    reply = await transcribe()
    if isinstance(reply, ErrorResponse):
        return reply
    _unfinished.set({})  # What the second passes leave is not resumed, which bounds the work.
    segments, rate, end = reply.segments, int(serving.asr_config.sample_rate), 0.0
    chunks = (await serving._decode_and_chunk_speech_async(audio))[0] if unfinished else ()
    for chunk in chunks:
        start, end = end, end + len(chunk) / rate
        if end - (resume := unfinished.get(start, end)) < _SHORTEST_SECONDS:
            continue
        rest = await transcribe(audio_data=_wav(chunk[round((resume - start) * rate) :], rate))
        if isinstance(rest, ErrorResponse):
            return rest
        for segment in rest.segments:
            segment.seek = int(start)
            segment.start, segment.end = segment.start + resume, segment.end + resume
        if rest.segments:
            # A segment's `seek` is its chunk's start in whole seconds, which tells chunks apart.
            earlier = [s for s in segments if s.seek < int(start) or s.start < resume]
            later = [s for s in segments if s.seek > int(start)]
            segments = [*earlier, *rest.segments, *later]
    _number_and_trim(segments, float(reply.duration))
    separator = asr_inter_chunk_separator(reply.language, serving.model_cls.no_space_languages)
    reply.segments, reply.text = segments, separator.join(segment.text for segment in segments)
    return reply


def _wav(samples: np.ndarray, rate: int) -> bytes:
    # Imported late, so that without the audio extra a request still gets vLLM's own advice.
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, rate, "FLOAT", format="WAV")
    return file.getvalue()


def _number_and_trim(segments: list[SpeechToTextSegment], duration: float) -> None:
    """Ends each segment by the next one's start, since an open one was closed at 30 s."""
    limit = duration
    for number, segment in reversed(list(enumerate(segments))):
        segment.id, segment.end = number, min(segment.end, limit)
        segment.start = limit = min(segment.start, segment.end)
