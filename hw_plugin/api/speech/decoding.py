"""Reads a recording a little at a time, so that its length does not matter to memory."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from vllm.exceptions import VLLMValidationError

_MOST_SECONDS = 4 * 3600
_DURATION = "VLLM_MAX_AUDIO_DECODE_DURATION_S"


def _check_length(seconds: float) -> None:
    # vLLM's own default is for a recording that is held whole. It takes 0 for no limit.
    if 0 < (most := int(os.environ.get(_DURATION, _MOST_SECONDS))) < seconds:
        message = f"The recording is longer than {most:,} seconds. Split it, or raise {_DURATION}."
        raise VLLMValidationError(message, parameter="file")


def _decoded(container: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(container.streams.audio[0]):
        with contextlib.suppress(av.InvalidDataError):  # Players skip a damaged frame too.
            yield from packet.decode()


def _frames(file: BinaryIO, rate: int) -> Iterator[np.ndarray]:
    import av  # Late, since it comes with the audio extra.

    # A playlist could otherwise name a file or an address for the decoder to open.
    options = {"protocol_whitelist": "none"}
    try:
        with av.open(file, "r", options=options, metadata_errors="ignore") as container:
            _check_length((container.duration or 0) / av.time_base)
            # Files that were joined end to end may differ in these.
            kind = operator.attrgetter("sample_rate", "layout.name", "format.name")
            for _, frames in itertools.groupby(_decoded(container), kind):
                resampler = av.AudioResampler("flt", "mono", rate, frame_size=rate)
                for frame in itertools.chain(frames, [None]):
                    yield from (each.to_ndarray()[0] for each in resampler.resample(frame))
    except (av.FFmpegError, IndexError) as error:
        raise VLLMValidationError("Invalid or unsupported audio file.", parameter="file") from error


def samples(file: BinaryIO, rate: int) -> Iterator[np.ndarray]:
    """In mono, a second at a time. It closes the file."""
    count = 0
    with file:
        for frame in _frames(file, rate):
            _check_length((count := count + len(frame)) / rate)
            if not np.isfinite(frame).all():
                raise VLLMValidationError(
                    "The audio has NaN or infinite samples.", parameter="file"
                )
            yield frame
    if not count:
        raise VLLMValidationError("The file has no audio.", parameter="file")
