"""Each word's time, from where Whisper's decoder looks in the audio as it writes that word."""

import asyncio
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionWord
from vllm.transformers_utils.processor import cached_processor_from_config

from hw_plugin.features.speech import pauses
from hw_plugin.features.speech.listener import Listener
from hw_plugin.features.speech.pauses import FRAMES_A_SECOND

# Written with no spaces, so that each character that can be told apart counts as a word.
_UNSPACED = "zh", "yue", "ja", "th", "lo", "my"


def first_frames(scores: np.ndarray) -> list[int]:
    """Dynamic time warping: where each row begins, on the path with the highest sum.

    The path goes from the first row and frame to the last, and never back in either.
    """
    frames = np.arange(scores.shape[1])
    entering, entries = np.where(frames == 0, 0.0, -np.inf), []
    for row in scores:
        sums = row.cumsum(dtype=np.float64)
        gains = entering - (sums - row)
        best = np.maximum.accumulate(gains)
        ending = sums + best
        diagonal = np.concatenate([[-np.inf], ending[:-1]])
        entering = np.maximum(ending, diagonal)
        entries.append(
            (np.maximum.accumulate(np.where(gains == best, frames, 0)), diagonal > ending)
        )
    found = [int(entries[-1][0][-1])]
    for entry, is_diagonal in reversed(entries[:-1]):
        found.append(int(entry[found[-1] - is_diagonal[found[-1]]]))
    return found[::-1]


def _is_spoken(text: str) -> bool:
    return any(unicodedata.category(character)[0] not in "PZ" for character in text)


def _characters(tokenizer: Any, tokens: list[int]) -> Iterator[tuple[str, int, int]]:
    """Yields the text, start and end of each run of tokens that decodes to whole characters."""
    first = 0
    for end in range(1, len(tokens) + 1):
        text = tokenizer.decode(tokens[first:end])
        if not text.endswith("\ufffd") or end == len(tokens):
            yield text, first, end
            first = end


def split(tokenizer: Any, tokens: list[int], language: str) -> list[tuple[str, int, int]]:
    """Returns each word's text and token range, without punctuation, which absorbs pauses."""
    words: list[list[tuple[str, int, int]]] = []
    for run in _characters(tokenizer, tokens):
        if not words or run[0][:1].isspace() or language in _UNSPACED:
            words.append([])
        words[-1].append(run)
    found = []
    for runs in words:
        if spoken := [index for index, run in enumerate(runs) if _is_spoken(run[0])]:
            kept = runs[spoken[0] : spoken[-1] + 1]
            found.append(("".join(run[0] for run in kept).strip(), kept[0][1], kept[-1][2]))
    return found


async def _scores(listener: Listener, samples: np.ndarray, tokens: list[int]) -> np.ndarray:
    """Returns alignment scores by frame: a row for each token, and one for the text's end."""
    serving, prompt = listener.serving, listener.prompts.start(listener.language, "transcribe")
    extract = cached_processor_from_config(serving.model_config).feature_extractor
    features = await asyncio.to_thread(extract, samples, sampling_rate=listener.rate)
    frames = max(1, len(samples) * FRAMES_A_SECOND // listener.rate)
    mel = np.asarray(features["input_features"][0], np.float32).tobytes()
    arguments = "align_speech", mel, [*prompt, *tokens], frames
    by_rank = await serving.engine_client.collective_rpc("call_hook", args=arguments)
    total = np.sum([np.frombuffer(scores, np.float32) for scores in by_rank], 0)
    return total.reshape(-1, frames)[len(prompt) - 1 :]


async def words_of(listener: Listener, samples: np.ndarray, text: str) -> list[TranscriptionWord]:
    """Returns the words of `text`, with times in seconds from the chunk's start."""
    tokenizer = listener.serving.tokenizer
    room = listener.serving.model_config.hf_config.max_target_positions - 4
    if not (tokens := listener.prompts.encode(text)[:room]):
        return []
    frames = first_frames(await _scores(listener, samples, tokens))
    levels, timed = pauses.levels(samples, listener.rate), []
    for word, first, last in split(tokenizer, tokens, listener.language):
        start, end = pauses.word_frames(levels, frames[first], frames[last])
        timed.append(
            TranscriptionWord(word=word, start=start / FRAMES_A_SECOND, end=end / FRAMES_A_SECOND)
        )
    return timed
