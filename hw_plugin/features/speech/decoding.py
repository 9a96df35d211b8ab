"""Reads a recording a little at a time, so that its length does not matter to memory."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from vllm.exceptions import VLLMValidationError

from hw_plugin.features.speech import channels

if TYPE_CHECKING:
    from av import AudioFrame, AudioResampler
    from av.container import InputContainer

_MOST_SECONDS = 4 * 3600
_DURATION = "VLLM_MAX_AUDIO_DECODE_DURATION_S"
_LARGEST_BLOCK = 1 << 16  # In samples, since a header may claim any rate.


def _check_length(seconds: float) -> None:
    # vLLM's own default is for a recording that is held whole. It takes 0 for no limit.
    if 0 < (most := int(os.environ.get(_DURATION, _MOST_SECONDS))) < seconds:
        message = f"The recording is longer than {most:,} seconds. Split it, or raise {_DURATION}."
        raise VLLMValidationError(message, parameter="file")


@contextlib.contextmanager
def _opened(file: BinaryIO) -> Iterator[InputContainer]:
    import av  # Late, since it comes with the audio extra.

    # A playlist could otherwise name a file or an address for the decoder to open.
    options = {"protocol_whitelist": "none"}
    file.seek(0)
    try:
        with av.open(file, "r", options=options, metadata_errors="ignore") as container:
            _check_length((container.duration or 0) / av.time_base)
            yield container
    except av.FFmpegError as error:
        raise VLLMValidationError("Invalid or unsupported audio file.", parameter="file") from error


def _decoded(container: InputContainer, track: int) -> Iterator[AudioFrame]:
    import av

    for packet in container.demux(container.streams.audio[track]):
        with contextlib.suppress(av.InvalidDataError):  # Players skip a damaged frame too.
            yield from packet.decode()


def _converted(frames: Iterable[AudioFrame], resampler: AudioResampler) -> Iterator[np.ndarray]:
    """Yields blocks of [samples, channels]."""
    for frame in itertools.chain(frames, [None]):
        for each in resampler.resample(frame):
            if not np.isfinite(block := each.to_ndarray()).all():
                message = "The audio contains NaN or infinite samples."
                raise VLLMValidationError(message, parameter="file")
            yield block.reshape(each.samples, -1)


def _in_mono(frames: Iterable[AudioFrame], own_rate: int) -> Iterator[AudioFrame]:
    """Yields at most a second at a time, which bounds what resampling can make of it."""
    import av

    to_floats = av.AudioResampler("flt", frame_size=min(own_rate, _LARGEST_BLOCK))
    for block in channels.mixed(_converted(frames, to_floats)):
        frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
        frame.sample_rate = own_rate
        yield frame


def tracks(file: BinaryIO) -> list[int]:
    """Returns the numbers of the audio tracks that can be decoded."""
    with _opened(file) as container:
        return [number for number, each in enumerate(container.streams.audio) if each.codec_context]


def samples(file: BinaryIO, rate: int, track: int = 0) -> Iterator[np.ndarray]:
    """Yields a track in mono, about a second at a time."""
    import av

    count = 0
    with _opened(file) as container:
        # Files that were joined end to end may differ in these.
        kind = operator.attrgetter("sample_rate", "layout.name", "format.name")
        for (own_rate, *_), frames in itertools.groupby(_decoded(container, track), kind):
            for block in _converted(_in_mono(frames, own_rate), av.AudioResampler(rate=rate)):
                _check_length((count := count + len(block)) / rate)
                yield block[:, 0]
