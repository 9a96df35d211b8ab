"""Cuts a recording into chunks that Whisper can hear, and leaves out its silences.

Speech rises and falls several times a second. So silence is whatever stays level, however loud it
is: hiss, hum, or nothing at all. Speech that is merely quiet is never taken for it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FRAMES_A_SECOND = 20
# In hertz. They are wide enough that noise varies little within one from frame to frame.
_BANDS = 100, 500, 1000, 1500, 2200, 3000, 4000
# The most that a band's power varies within a second of silence. Noise varies by about half that.
_LEVEL_DECIBELS = 9
# Below what 16-bit samples can hold.
_NO_POWER = 1e-10
# Whisper copes with a shorter pause, and each further chunk costs a pass of its encoder.
_LONG_PAUSE_FRAMES = 4 * FRAMES_A_SECOND


class Chunk(NamedTuple):
    start: float  # In seconds.
    samples: np.ndarray
    is_last: bool


def has_sound(samples: np.ndarray, rate: int) -> np.ndarray:
    """Returns, for each frame, whether the level changes within half a second of it."""
    hop = rate // FRAMES_A_SECOND
    if len(samples) < rate // 2 or not samples.any():  # Too short to tell, or no need to.
        return np.full(-(-len(samples) // hop), samples.any())
    frames = sliding_window_view(samples, 2 * hop)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(2 * hop))) ** 2 / hop
    edges = [hertz * 2 * hop // rate for hertz in _BANDS]
    bands = np.add.reduceat(power[:, : edges[-1]], edges[:-1], axis=1)
    half, lost = FRAMES_A_SECOND // 2, -(-len(samples) // hop) - len(frames)
    levels = np.pad(10 * np.log10(bands + _NO_POWER), ((half, half + lost), (0, 0)), "edge")
    return (np.ptp(sliding_window_view(levels, 2 * half + 1, 0), -1) > _LEVEL_DECIBELS).any(1)


def _quietest_cut(samples: np.ndarray, rate: int) -> int:
    """Returns a place in the last quarter, which usually has a pause of a quarter of a second."""
    width, first = rate // 4, len(samples) * 3 // 4
    windows = samples[first : first + (len(samples) - first) // width * width].reshape(-1, width)
    return first + int((windows**2).sum(1).argmin()) * width + width // 2


def halves(chunk: Chunk, rate: int) -> tuple[Chunk, Chunk]:
    """Returns a chunk in two, cut at the quietest place near its middle."""
    start, samples, is_last = chunk
    cut = _quietest_cut(samples[: len(samples) * 4 // 7], rate)
    return Chunk(start, samples[:cut], False), Chunk(start + cut / rate, samples[cut:], is_last)


def _first_cut(samples: np.ndarray, rate: int, is_last: bool) -> tuple[int, bool]:
    """Returns how many samples to take next, and whether they have sound to transcribe."""
    sounding, hop = np.flatnonzero(has_sound(samples, rate)), rate // FRAMES_A_SECOND
    if not len(sounding):  # Its last second may turn out to lead into speech.
        return len(samples) - rate * (not is_last), False
    if sounding[0] >= FRAMES_A_SECOND:
        return int(sounding[0]) * hop, False
    pauses = np.diff(sounding, append=len(samples) // hop) > _LONG_PAUSE_FRAMES
    if pauses.any():
        return int(sounding[pauses.argmax()] + 1) * hop, True
    return len(samples) if is_last else _quietest_cut(samples, rate), True


class Chunker:
    def __init__(self, blocks: Iterator[np.ndarray], rate: int, chunk_seconds: float) -> None:
        self._blocks, self._rate, self._size = blocks, rate, int(chunk_seconds * rate)
        self._held: np.ndarray = np.empty(0, np.float32)
        self._taken = 0
        self.is_done = False

    @property
    def seconds(self) -> float:
        """The length of the recording that has been consumed so far."""
        return self._taken / self._rate

    def _fill(self) -> None:
        parts, count = [self._held], len(self._held)
        while count <= self._size and (more := next(self._blocks, None)) is not None:
            parts.append(more)
            count += len(more)
        self._held = np.concatenate(parts)

    def step(self) -> Chunk | None:
        """Takes at most one chunk's length of the recording, and returns it unless it is silent."""
        self._fill()
        count, is_heard = _first_cut(
            self._held[: self._size], self._rate, is_last=len(self._held) <= self._size
        )
        self.is_done = count >= len(self._held)
        chunk = Chunk(self.seconds, self._held[:count], self.is_done)
        self._held, self._taken = self._held[count:], self._taken + len(chunk.samples)
        return chunk if is_heard else None
