"""Recovers the speech at the end of a chunk of audio, in a transcript with timestamps.

Whisper writes each segment as `<|start|> text <|end|>`. If its output for a chunk ends in any other
way, it has not finished, and it expects another pass from the last segment's end. vLLM drops all
that follows a chunk's last whole segment. Here each unfinished end gets that second pass, and any
text that is still left open becomes a segment too.
"""

import numpy as np
from vllm.entrypoints.speech_to_text.base.serving import SpeechToTextSegment
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionSegment
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationSegment
from vllm.logprobs import Logprob

from hw_plugin.features.speech import pauses
from hw_plugin.features.speech.chunks import has_sound
from hw_plugin.features.speech.listener import Listener, Transcript
from hw_plugin.features.speech.no_speech import without_notes

# Whisper invents words for audio that is shorter than a word.
_SHORTEST_SECONDS = 0.3
# A token for each 20 ms of a chunk of 30 s. They follow all the tokens of text.
_TIMESTAMPS = 1500


def _parse(listener: Listener, written: Transcript) -> tuple[list[SpeechToTextSegment], float]:
    """Returns the segments, and the time to resume from, which is 0 if Whisper has finished."""
    serving, first_time = listener.serving, listener.prompts.first_time
    steps = [*zip(written.tokens, written.logprobs, strict=True)]
    if steps[-1][0] == listener.prompts.end:
        steps.pop()
    if is_open := steps[-1][0] < first_time:
        steps.append((first_time + _TIMESTAMPS, 0.0))
    segments = serving._get_verbose_segments(
        tuple(token for token, _ in steps),
        [{token: Logprob(logprob)} for token, logprob in steps],
        listener.request,
        TranslationSegment if serving.task_type == "translate" else TranscriptionSegment,
    )
    # A second pass would evade the client's limit.
    if len(written.tokens) == listener.max_tokens:
        resume = 0.0
    elif is_open:
        resume = segments[-1].start
    else:
        resume = segments[-1].end if steps[-2][0] >= first_time else 0.0
    for segment in segments:
        segment.text, segment.temperature = without_notes(segment.text), written.temperature
    return [segment for segment in segments if segment.text.strip()], resume


async def segments_of(
    listener: Listener, samples: np.ndarray, written: Transcript
) -> list[SpeechToTextSegment]:
    """Returns the segments of one chunk's transcript, with times from its start."""
    segments, resume = _parse(listener, written)
    rest, rate = samples[round(resume * listener.rate) :], listener.rate
    if resume and len(rest) >= _SHORTEST_SECONDS * rate and has_sound(rest, rate).any():
        # What the second pass leaves is not resumed, which bounds the work.
        more = await listener.transcribe(rest)
        later = _parse(listener, more)[0] if more else []
        for segment in later:
            segment.start, segment.end = segment.start + resume, segment.end + resume
        if later:
            segments = [*(each for each in segments if each.start < resume), *later]
    # Each ends by the next one's start, since an open one was closed at 30 s.
    limit, is_sounding = len(samples) / rate, has_sound(samples, rate)
    for segment in reversed(segments):
        end = min(segment.end, limit)
        limit = min(segment.start, end)
        segment.start, segment.end = pauses.segment_times(is_sounding, limit, end)
    return segments
