"""Recovers the speech at the end of a chunk of audio, in a transcript with timestamps.

Whisper writes each segment as `<|start|> text <|end|>`. If its output for a chunk ends in any other
way, it has not finished, and it expects another pass from the last segment's end. vLLM drops all
that follows a chunk's last whole segment. Here each unfinished
end gets that second pass, and any text that is still left open becomes a segment too.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np
from vllm.entrypoints.speech_to_text.base.serving import (
    SpeechToTextBaseServing,
    SpeechToTextSegment,
)
from vllm.logprobs import Logprob

from hw_plugin.api.speech.chunks import has_sound
from hw_plugin.api.speech.listener import Listener
from hw_plugin.api.speech.no_speech import without_notes

# Whisper invents words for audio that is shorter than a word.
_SHORTEST_SECONDS = 0.3
# A token for each 20 ms of a chunk of 30 s. They follow all the tokens of text.
_TIMESTAMPS = 1500

# For the chunk in this task: the time to resume it from, after each pass that left it unfinished.
_resume_at: ContextVar[list[float]] = ContextVar("resume_at")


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
        _resume_at.get([]).append(resume)
    return segments


async def _heard(listener: Listener, samples: np.ndarray) -> list[SpeechToTextSegment]:
    segments = (await listener.transcribe(samples)).segments
    for segment in segments:
        segment.text = without_notes(segment.text)
    if segments := [segment for segment in segments if segment.text.strip()]:
        listener.keep_language()
    return segments


async def segments_of(listener: Listener, samples: np.ndarray) -> list[SpeechToTextSegment]:
    """Those of one chunk, with times from its start."""
    times: list[float] = []
    _resume_at.set(times)
    segments = await _heard(listener, samples)
    # What the second pass leaves is not resumed, which bounds the work.
    for resume in times[:1]:
        rest, rate = samples[round(resume * listener.rate) :], listener.rate
        if len(rest) < _SHORTEST_SECONDS * rate or not has_sound(rest, rate).any():
            break
        if later := await _heard(listener, rest):
            for segment in later:
                segment.start, segment.end = segment.start + resume, segment.end + resume
            segments = [*(each for each in segments if each.start < resume), *later]
    # Each ends by the next one's start, since an open one was closed at 30 s.
    limit = len(samples) / listener.rate
    for segment in reversed(segments):
        segment.end = min(segment.end, limit)
        segment.start = limit = min(segment.start, segment.end)
    return segments
