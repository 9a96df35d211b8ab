"""Whisper's routes on recordings longer than its 30 seconds. espeak-ng speaks them."""

import difflib
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from hw_plugin_tools.bench.voice import RATE, SENTENCES, speak, wav, words
from tests.engine.servers import launch

pytestmark = pytest.mark.full
MODEL = "openai/whisper-base"
# A sentence has 14 words or more. Whisper mishears a few in a row at most.
LONGEST_LOSS = 4


@pytest.fixture(scope="module")
def recordings():
    """Each has the sentences in another order, so its seam falls in another place."""
    texts = [" ".join(random.Random(seed).sample(SENTENCES, len(SENTENCES))) for seed in range(6)]
    return [(text, wav(speak(text))) for text in texts]


@pytest.fixture(scope="module")
def server():
    with launch(MODEL) as server:
        server.wait_until_healthy()
        yield server


def post(server, audio, kind, route="transcriptions", **fields):
    form = {"language": "en", "temperature": 0, "seed": 0, "response_format": kind, **fields}
    return requests.post(f"{server.url}/v1/audio/{route}", form, files={"file": ("a.wav", audio)})


def longest_loss(said, heard):
    """The most words in a row that the transcript lacks, or has in excess."""
    said, heard = words(said), words(heard)
    edits = difflib.SequenceMatcher(None, said, heard, autojunk=False).get_opcodes()
    return max(abs((b - a) - (d - c)) for _, a, b, c, d in edits)


def losses(server, recordings, kind):
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda pair: post(server, pair[1], kind).json(), recordings))
    pairs = zip(recordings, replies, strict=True)
    return [longest_loss(said, reply["text"]) for (said, _), reply in pairs]


@pytest.mark.parametrize("kind", ["json", "verbose_json"])
def test_no_speech_is_lost_or_repeated_at_a_seam(server, recordings, kind):
    assert max(losses(server, recordings, kind)) <= LONGEST_LOSS


def test_subtitles_are_the_segments(server, recordings):
    audio = recordings[0][1]
    verbose = post(server, audio, "verbose_json").json()
    segments = verbose["segments"]
    times = [segment[key] for segment in segments for key in ("start", "end")]
    assert times == sorted(times)
    assert 45 < times[-1] <= float(verbose["duration"])
    assert [segment["id"] for segment in segments] == list(range(len(segments)))
    for kind, media_type, head in ("srt", "text/plain", "1\n"), ("vtt", "text/vtt", "WEBVTT\n\n"):
        reply = post(server, audio, kind)
        assert reply.headers["content-type"] == f"{media_type}; charset=utf-8"
        assert reply.text.startswith(head)
        assert re.findall(" --> .*\n(.*)", reply.text) == [s["text"].strip() for s in segments]


@pytest.mark.parametrize("route", ["transcriptions", "translations"])
def test_text_streams_and_errors(server, route):
    audio = wav(speak(SENTENCES[1]))
    text = post(server, audio, "json", route).json()["text"]
    assert longest_loss(SENTENCES[1], text) <= LONGEST_LOSS
    assert post(server, audio, "text", route).text == f"{text.strip()}\n"
    assert post(server, audio, "text", route, stream=True).text.endswith("data: [DONE]\n\n")
    refused = post(server, audio, "srt", route, stream=True)
    assert refused.status_code == 400
    assert "srt cannot be streamed" in refused.json()["error"]["message"]
    assert post(server, b"noise", "vtt", route).status_code == 400


def test_an_answer_cut_short_keeps_its_words_and_its_limit(server):
    audio = np.concatenate([speak(SENTENCES[1]), np.zeros(RATE)])
    (segment,) = post(server, wav(audio), "verbose_json", max_completion_tokens=3).json()[
        "segments"
    ]
    assert len(segment["tokens"]) == 3
    assert segment["end"] == pytest.approx(len(audio) / RATE)


def test_without_the_hijack_sentences_are_lost(recordings):
    off = {"HW_PLUGIN_HIJACK_TRANSCRIPTS": "off"}
    with launch(MODEL, env=off) as server:
        server.wait_until_healthy()
        assert max(losses(server, recordings, "verbose_json")) > LONGEST_LOSS
        audio = wav(speak(SENTENCES[1]))
        assert post(server, audio, "text").headers["content-type"] == "application/json"
        assert post(server, audio, "srt").status_code == 400
