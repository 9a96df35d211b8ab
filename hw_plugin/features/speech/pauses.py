"""Takes the pauses out of the times that Whisper gives, where one part begins as another ends."""

import numpy as np

from hw_plugin.features.speech import chunks

FRAMES_A_SECOND = 50  # Of the encoder's output.
_PAUSE_FRAMES = 20  # No word has so long a gap in it.
_EDGE_FRAMES = 4  # A word's first and last sounds may be faint.
# How far a pause is below the word beside it: half-way to the noise, within these limits.
_LEAST_DECIBELS, _MOST_DECIBELS = 3, 15


def levels(samples: np.ndarray, rate: int) -> np.ndarray:
    """Returns each frame's decibels over the quietest, with hum filtered out."""
    hop = rate // FRAMES_A_SECOND
    changes = np.pad(np.diff(samples.astype(np.float64)), (1, -len(samples) % hop))
    decibels = 10 * np.log10((changes.reshape(-1, hop) ** 2).mean(1) + 1e-12)
    return decibels - np.percentile(decibels, 5)


def word_frames(levels: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """Returns the first frame and the end of the longest sound in a word's span."""
    if end - start <= _PAUSE_FRAMES:
        return start, end
    peak = levels[start:end].max()
    drop = np.clip(peak / 2, _LEAST_DECIBELS, _MOST_DECIBELS)
    loud = start + np.flatnonzero(levels[start:end] > peak - drop)
    sound = max(np.split(loud, np.flatnonzero(np.diff(loud) > _PAUSE_FRAMES) + 1), key=len)
    first, last = int(sound[0]), int(sound[-1]) + 1
    return (
        first - _EDGE_FRAMES if first - start > _PAUSE_FRAMES else start,
        last + _EDGE_FRAMES if end - last > _PAUSE_FRAMES else end,
    )


def segment_times(is_sounding: np.ndarray, start: float, end: float) -> tuple[float, float]:
    """Returns a segment's times without a long silence at either end."""
    times = np.flatnonzero(is_sounding) / chunks.FRAMES_A_SECOND
    # Sound near an end may be a neighbour's: it is noticed from half a second away, and Whisper
    # tends to end a segment a little into the next.
    inner = times[(start + 0.75 <= times) & (times <= end - 1)]
    if not len(inner):
        return start, end
    first, last = float(inner[0]), float(inner[-1])
    return first if first - start > 1.5 else start, last if end - last > 1.5 else end
