"""Whisper through `vllm serve`, beside faster-whisper on the same weights. Both decode greedily."""

import argparse
import io
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import requests

from hw_plugin import Refusal
from hw_plugin.host import Host

from .harness import OURS, Result, turns
from .server import serving

_PEER, _CLIPS, _SENTENCES_IN_A_CLIP = "faster-whisper", 8, 4
_ONE, _MANY = "one clip", f"{_CLIPS} clips at once"
_GREEDY = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}

# From WAV files to their transcripts.
Run = Callable[[Sequence[bytes]], list[str]]


def _at_once(transcribe: Callable[[bytes], str], clips: Sequence[bytes]) -> list[str]:
    with ThreadPoolExecutor(len(clips)) as pool:
        return list(pool.map(transcribe, clips))


def _post(url: str, clip: bytes) -> str:
    form, file = {"language": "en", "temperature": 0}, {"file": ("clip.wav", clip)}
    reply = requests.post(f"{url}/v1/audio/transcriptions", form, files=file)
    if not reply.ok:
        raise Refusal(f"This suite needs a Whisper model. The server said: {reply.text}")
    return reply.json()["text"]


def _alone(model: Any, clip: bytes) -> str:
    return "".join(segment.text for segment in model.transcribe(io.BytesIO(clip), **_GREEDY)[0])


def _batched(model: Any, clips: Sequence[bytes]) -> list[str]:
    """Transcribes the clips in one batch, as 30-second parts of one recording.

    faster-whisper's pipeline batches only within a recording.
    """
    from faster_whisper import BatchedInferencePipeline, decode_audio

    from .voice import RATE

    sounds = [decode_audio(io.BytesIO(clip)) for clip in clips]
    whole = np.concatenate([np.pad(sound, (0, 30 * RATE - len(sound))) for sound in sounds])
    parts = [{"start": 30 * i, "end": 30 * i + len(x) / RATE} for i, x in enumerate(sounds)]
    segments, _ = BatchedInferencePipeline(model).transcribe(
        whole, clip_timestamps=parts, batch_size=len(clips), **_GREEDY
    )
    texts = [""] * len(clips)
    for segment in segments:
        texts[int(segment.start + 0.01) // 30] += segment.text
    return texts


def _peers(name: str, folder: str, compute_type: str) -> dict[str, dict[str, Run]]:
    """For each row, the ways that faster-whisper can be run."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    files = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(name, copy_files=files).convert(folder, force=True)
    load, threads = partial(WhisperModel, folder, "cpu", 0, compute_type), Host().threads()
    whole, split = load(cpu_threads=threads), load(cpu_threads=1, num_workers=threads)
    return {
        _ONE: {_PEER: partial(_at_once, partial(_alone, whole))},
        _MANY: {
            f"{_PEER}, batched": partial(_batched, whole),
            f"{_PEER}, a worker a core": partial(_at_once, partial(_alone, split)),
        },
    }


def measure(arguments: argparse.Namespace) -> Result:
    if missing := [name for name in ("faster_whisper", "soundfile") if not find_spec(name)]:
        raise Refusal(f"This suite needs {missing[0]}. Install the `audio` and `bench` extras.")
    from . import voice

    rng, result, quantization = random.Random(0), Result(), arguments.quantization
    texts = [" ".join(rng.sample(voice.SENTENCES, _SENTENCES_IN_A_CLIP)) for _ in range(_CLIPS)]
    sounds = [voice.speak(text) for text in texts]
    # Every round sends the same clips, so no cache may remember them.
    options = ["--mm-processor-cache-gb", "0", "--no-enable-prefix-caching"]
    with serving(arguments, *options) as server, tempfile.TemporaryDirectory() as folder:
        ours: Run = partial(_at_once, partial(_post, server.url))
        warm_up = [voice.wav(voice.speak(voice.SENTENCES[0]))]
        ours(warm_up)
        peers = _peers(arguments.model, folder, "int8" if quantization else "float32")
        for run in (ours, *peers[_ONE].values(), *peers[_MANY].values()):
            run(warm_up)
        rows = {label: {OURS: ours, **others} for label, others in peers.items()}
        singles = {name: itertools.cycle(sounds) for name in rows[_ONE]}
        for label, name, run in turns(arguments.rounds, rows):
            chosen = sounds if label == _MANY else [next(singles[name])]
            clips, length = [*map(voice.wav, chosen)], sum(map(len, chosen)) / voice.RATE
            time.sleep(0.5)  # Each runtime's threads spin for a while after its last call.
            start, heard = time.perf_counter(), run(clips)
            result.add(label, "x real time", name, length / (time.perf_counter() - start))
            if label == _MANY:
                result.details[name] = {
                    "word errors": sum(map(voice.word_errors, texts, heard)),
                    "words": len(voice.words(" ".join(texts))),
                }
    return result
