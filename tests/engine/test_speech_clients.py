"""Whisper's routes through OpenAI's client, on one small server. espeak-ng speaks the audio."""

import http.client
import io
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import av
import numpy as np
import openai
import pytest
import requests
import soundfile

from hw_plugin_tools.bench.voice import RATE, SENTENCES, speak, wav, word_errors, words
from tests.engine.http import eventually
from tests.engine.servers import launch
from tests.engine.test_transcripts import bumps, longest_loss, noise

MODEL, SAID = "openai/whisper-tiny", SENTENCES[1]
TIMED = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}


@pytest.fixture(scope="module")
def server():
    with launch(MODEL, env={"VLLM_MAX_AUDIO_DECODE_DURATION_S": "0"}) as server:
        server.wait_until_healthy()
        yield server


def transcribe(server, audio, **fields):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, timeout=120)
    file = "a.wav", audio if isinstance(audio, bytes) else wav(audio)
    return client.audio.transcriptions.create(model=MODEL, file=file, **{"language": "en"} | fields)


def streamed(server, audio, **fields):
    *deltas, done = transcribe(server, audio, stream=True, **fields)
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text
    return done


def test_a_stream_serves_openais_clients_and_vllms(server):
    audio = np.concatenate([speak(SAID), np.zeros(6 * RATE), speak(SAID)])
    text = transcribe(server, audio).text
    assert word_errors(f"{SAID} {SAID}", text) <= 2
    assert streamed(server, audio).text == text
    *events, done = transcribe(
        server, audio, stream=True, extra_body={"stream_include_usage": True}
    )
    choices = [event.choices[0] for event in events]
    assert "".join(choice["delta"]["content"] for choice in choices) == text
    assert [choice.get("finish_reason") for choice in choices] == [None] * len(events[1:]) + [
        "stop"
    ]
    assert done.usage.output_tokens == done.usage.completion_tokens >= len(words(text))


def test_a_prompt_may_be_of_any_length(server):
    prompt = " ".join(SENTENCES[2:] * 4)
    assert word_errors(SAID, transcribe(server, speak(SAID), prompt=prompt).text) <= 1


@pytest.mark.parametrize(
    "fields",
    [
        {"extra_body": {"hotwords": "Jon, Marc"}},
        {"keywords": ["Jon", "Marc"], "prompt": " ".join(SENTENCES[4:6])},
    ],
    ids=["hotwords", "keywords"],
)
def test_hotwords_are_spelled_as_given(server, fields):
    audio = speak("After dinner we walked along the river with Jon and Marc.")
    assert "John and Mark" in transcribe(server, audio).text
    assert "Jon and Marc" in transcribe(server, audio, **fields).text


@pytest.mark.parametrize("language", ["en", openai.omit], ids=["en", "detected"])
def test_hotwords_are_not_heard_in_noise(server, language):
    fields = {"language": language, "keywords": ["Siobhan", "Kowalczyk", "Kubernetes"]}
    assert transcribe(server, bumps(12), **fields).text == ""
    assert streamed(server, bumps(12), **fields).text == ""


def video(*tracks):
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        picture = container.add_stream("mpeg4", 1, width=16, height=16)
        streams = [container.add_stream("flac", RATE, layout="mono") for _ in tracks]
        container.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode()])
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def test_speech_is_heard_in_any_channel_and_track(server):
    speech = speak(SAID)
    opposed = wav(np.stack([speech, -speech], 1))
    for audio in opposed, video(0 * speech, bumps(5), speech, speak(SENTENCES[2])):
        assert word_errors(SAID, transcribe(server, audio).text) <= 1
        assert word_errors(SAID, streamed(server, audio).text) <= 1


def test_no_word_or_segment_runs_into_a_pause(server):
    first = speak(SAID)
    audio = np.concatenate([first, np.zeros(3 * RATE), speak(SENTENCES[2])])
    reply = transcribe(server, audio + noise(30)[: len(audio)], **TIMED)
    assert len(reply.words) >= 28
    pause = len(first) / RATE
    for word in reply.words:
        assert word.end <= pause or word.start >= pause + 2.8
    for segment in reply.segments:
        assert segment.end <= pause + 0.5 or segment.start >= pause + 2.3


def test_any_language_of_the_checkpoint_is_detected(server):
    text = "Gallia est omnis divisa in partes tres, quarum unam incolunt Belgae, aliam Aquitani."
    fields = {"response_format": "verbose_json", "extra_body": {"max_completion_tokens": 8}}
    audio, fields["language"] = speak(text, "la"), openai.omit
    assert transcribe(server, audio, **fields).language == "la"
    assert transcribe(server, audio, languages=["ja", "it"], **fields).language in ("ja", "it")


def test_a_beam_search_has_segments(server):
    beams = {"use_beam_search": True, "n": 2, "max_completion_tokens": 3}
    reply = transcribe(server, speak(SAID), response_format="verbose_json", extra_body=beams)
    assert [words(segment.text) for segment in reply.segments] == [words(SAID)[:3]]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"keywords": ["word"] * 200}, "hotwords are longer than the 223"),
        ({"language": "yue"}, "Unsupported language"),
        ({"include": ["logprobs"]}, "does not support include"),
        ({"extra_body": {"to_language": "de"}}, "only to English"),
        ({"response_format": "diarized_json"}, "diarized_json"),
        ({"temperature": -1, "stream": True}, "temperature"),
        ({"audio": b"noise", "stream": True}, "Invalid or unsupported"),
        ({"audio": wav(np.zeros(0))}, "no audio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_whisper_cannot_do_is_refused(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        transcribe(server, **{"audio": np.zeros(RATE)} | fields)


def test_endless_silence_holds_nobody_up_and_ends_with_its_client(server):
    soundfile.write(file := io.BytesIO(), np.zeros(900_000), 1, "PCM_U8", format="WAV")
    route, ten_days = f"{server.url}/v1/audio/transcriptions", file.getvalue()

    def open_uploads():
        found = []
        for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                found.append(link.stat())
        return {each.st_ino for each in found if each.st_size == len(ten_days)}

    with ExitStack() as clients:
        for stream in (False, True) * 3:
            form, files = {"stream": stream}, {"file": ("a.wav", ten_days)}
            request = requests.Request("POST", route, data=form, files=files).prepare()
            client = http.client.HTTPConnection(server.url.removeprefix("http://"))
            clients.enter_context(closing(client))
            client.request("POST", request.path_url, request.body, request.headers)
        eventually(lambda: len(open_uploads()) == 6)
        assert word_errors(SAID, transcribe(server, speak(SAID)).text) <= 1
    eventually(lambda: not open_uploads())
    assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def english():
    """It has few positions, so that three sentences fill them."""
    with launch(f"{MODEL}.en", "--served-model-name", MODEL, "--max-model-len", "64") as server:
        server.wait_until_healthy()
        yield server


def test_an_english_only_checkpoint(english):
    reply = transcribe(english, speak(SAID), language=openai.omit, **TIMED)
    assert reply.language == "en"
    assert word_errors(SAID, " ".join(word.word for word in reply.words)) <= 1
    with pytest.raises(openai.BadRequestError, match="This model knows: en"):
        transcribe(english, speak(SAID), language="de")
    files = {"file": ("a.wav", wav(speak(SAID)))}
    refusal = requests.post(f"{english.url}/v1/audio/translations", files=files)
    assert "cannot translate" in refusal.json()["error"]["message"]


def test_a_prompt_gives_way_to_the_transcript(english):
    audio, prompt = speak(" ".join(SENTENCES[:3])), " ".join(SENTENCES[3:])
    for reply in (ask(english, audio, prompt=prompt) for ask in (transcribe, streamed)):
        assert word_errors(" ".join(SENTENCES[:3]), reply.text) <= 3


@pytest.mark.parametrize("kind", ["json", "verbose_json"])
def test_a_chunk_may_have_more_text_than_the_model_has_positions(english, kind):
    said = " ".join(SENTENCES[:5])
    assert longest_loss(said, transcribe(english, speak(said), response_format=kind).text) <= 2
