"""Whisper's routes on recordings longer than its 30 seconds. espeak-ng speaks them."""

import difflib
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import soundfile
from transformers import pipeline

from hw_plugin_tools.bench.voice import RATE, SENTENCES, speak, wav, words
from tests.engine.servers import launch

full = pytest.mark.full
MODEL = "openai/whisper-base"
# A sentence has 14 words or more. Whisper mishears a few in a row at most.
LONGEST_LOSS = 4
WORDS = {"timestamp_granularities[]": "word"}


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


@pytest.mark.parametrize("kind", [pytest.param("json", marks=full), "verbose_json"])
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


@full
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


def noise(seconds, level=0.002):
    return np.random.default_rng(0).normal(0, level, int(seconds * RATE))


def bumps(seconds):
    """Faint noise that is not steady, so that it is the model which must find no speech in it."""
    return noise(seconds) * (1 + 5 * (np.arange(seconds * RATE) % (2 * RATE) < RATE / 10))


def streamed(server, audio, **fields):
    *lines, last = post(server, audio, "json", stream=True, **fields).text.split("data: ")[1:]
    assert last == "[DONE]\n\n"
    events = [*map(json.loads, lines)]
    assert len({event["id"] for event in events}) == 1
    return "".join(c["delta"]["content"] for event in events for c in event["choices"]), events


@pytest.mark.parametrize("language", [pytest.param("en", marks=full), None])
@pytest.mark.parametrize(
    "samples", [noise(12), noise(40, 0), noise(0.2, 0), bumps(12)], ids=[*"abcd"]
)
def test_silence_gives_no_text(server, samples, language):
    audio = wav(samples)
    assert post(server, audio, "json", language=language).json()["text"] == ""
    assert streamed(server, audio, language=language)[0] == ""
    assert post(server, audio, "srt", language=language).text == ""
    verbose = post(server, audio, "verbose_json", language=language, **WORDS).json()
    assert (verbose["segments"], verbose["words"]) == ([], [])
    assert float(verbose["duration"]) == len(samples) / RATE
    assert post(server, audio, "json", model="another").status_code == 404
    assert post(server, audio, "json", language="klingon").status_code == 400


@full
@pytest.mark.parametrize("loudness", [1, 0.003])
def test_a_short_or_quiet_answer_is_not_taken_for_silence(server, loudness):
    audio = wav(np.concatenate([noise(3, 0), speak("Good morning."), noise(3, 0)]) * loudness)
    assert words(post(server, audio, "json").json()["text"]) == ["good", "morning"]
    assert words(streamed(server, audio)[0]) == ["good", "morning"]


@full
def test_times_stay_right_after_silences(server):
    pauses, parts, starts = (9, 3, 70, 12), [], []
    for pause, sentence in zip(pauses, SENTENCES, strict=False):
        parts.append(np.zeros(pause * RATE))
        starts.append(sum(map(len, parts)) / RATE)
        parts.append(speak(sentence))
    samples = np.concatenate([*parts, np.zeros(40 * RATE)])
    audio, said = wav(samples + noise(len(samples) / RATE)), " ".join(SENTENCES[:4])
    verbose = post(server, audio, "verbose_json", **WORDS).json()
    text, events = streamed(server, audio, stream_include_usage=True)
    for heard in verbose["text"], post(server, audio, "json").json()["text"], text:
        assert longest_loss(said, heard) <= 2
    assert events[-1]["usage"]["completion_tokens"] >= len(words(said))
    for start in starts:
        assert min(abs(word["start"] - start) for word in verbose["words"]) < 0.6
    for start in starts[0], *starts[2:]:  # Whisper itself hears the short pause.
        assert min(abs(segment["start"] - start) for segment in verbose["segments"]) < 0.8


@full
@pytest.mark.parametrize("before", [noise(45), bumps(60)], ids=["steady", "bumps"])
def test_the_language_is_detected_on_speech(server, before):
    text = "Guten Morgen, meine Damen und Herren. Heute ist das Wetter in Deutschland sehr schön."
    speech = speak(text, voice="de")
    audio = wav(np.concatenate([before, speech]))
    assert post(server, audio, "verbose_json", language=None).json()["language"] == "de"


@full
def test_words_have_the_times_that_transformers_gives_them(server):
    samples = speak(" ".join(SENTENCES[:3]))
    found = post(server, wav(samples), "verbose_json", **WORDS).json()["words"]
    options = {"return_timestamps": "word", "generate_kwargs": {"language": "en", "num_beams": 1}}
    theirs = pipeline("automatic-speech-recognition", MODEL)(samples.astype(np.float32), **options)
    expected = [(chunk["text"].strip(" .,"), chunk["timestamp"][0]) for chunk in theirs["chunks"]]
    matcher = difflib.SequenceMatcher(None, [x["word"] for x in found], [x for x, _ in expected])
    pairs = [(a + n, b + n) for a, b, size in matcher.get_matching_blocks() for n in range(size)]
    assert len(pairs) >= 0.9 * len(expected) > 35
    assert np.mean([abs(found[a]["start"] - expected[b][1]) for a, b in pairs]) < 0.05
    times = [word[key] for word in found for key in ("start", "end")]
    assert times == sorted(times)
    assert post(server, wav(samples), "verbose_json").json()["words"] is None
    assert "verbose_json" in post(server, wav(samples), "json", **WORDS).json()["error"]["message"]


@full
@pytest.mark.parametrize("flags", ["--tensor-parallel-size 2", "--quantization hw_int8"])
def test_words_with_other_features(server, flags):
    def starts(server):
        reply = post(server, wav(speak(SENTENCES[1])), "verbose_json", **WORDS).json()
        return [word["start"] for word in reply["words"]]

    with launch(MODEL, *flags.split()) as other:
        other.wait_until_healthy()
        assert starts(other) == pytest.approx(starts(server), abs=0.1)


@full
def test_a_long_recording_that_repeats_itself_is_not_sampled_again(server):
    said = " ".join([SENTENCES[1]] * 8)
    heard = post(server, wav(speak(said)), "json").json()["text"]
    assert {*words(heard)} <= {*words(said), "listen"}


@full
def test_an_hours_recording(server, tmp_path):
    minute = np.concatenate([speak(SENTENCES[1]), np.zeros(60 * RATE)])[: 60 * RATE]
    with soundfile.SoundFile(file := tmp_path / "a.wav", "w", RATE, 2) as writer:
        for _ in range(60):
            writer.write(np.stack([minute, minute], 1))
    reply = post(server, file.read_bytes(), "verbose_json").json()
    assert float(reply["duration"]) == 3600
    assert {round(segment["start"] / 60) for segment in reply["segments"]} == {*range(60)}
    assert longest_loss(" ".join([SENTENCES[1]] * 60), reply["text"]) <= LONGEST_LOSS


def test_an_upload_past_the_limit_is_refused():
    with launch(MODEL, env={"VLLM_MAX_AUDIO_CLIP_FILESIZE_MB": "1"}) as server:
        server.wait_until_healthy()
        assert "over 1 MiB" in post(server, wav(noise(40)), "json").json()["error"]["message"]
        request = post(server, wav(noise(40)), "json").request
        kind = {"content-type": request.headers["content-type"]}
        assert requests.post(request.url, iter([request.body]), headers=kind).status_code == 413


@full
def test_without_the_hijack_sentences_are_lost(recordings):
    off = {"HW_PLUGIN_HIJACK_TRANSCRIPTS": "off"}
    with launch(MODEL, env=off) as server:
        server.wait_until_healthy()
        assert max(losses(server, recordings, "verbose_json")) > LONGEST_LOSS
        assert post(server, wav(noise(12)), "json").json()["text"].strip()
        audio = wav(speak(SENTENCES[1]))
        assert post(server, audio, "text").headers["content-type"] == "application/json"
        assert post(server, audio, "srt").status_code == 400
