"""Where a recording is cut, and how words are matched to its frames."""

import io
import itertools
import tracemalloc

import numpy as np
import pytest
import soundfile
from transformers import AutoTokenizer
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError

from hw_plugin.features.speech import decoding, pauses, words
from hw_plugin.features.speech.chunks import Chunker
from hw_plugin.features.speech.no_speech import settled, without_notes
from hw_plugin.features.speech.prompts import Prompts

RATE = 16_000


def babble(seconds):
    """Four syllables a second."""
    time = np.arange(int(seconds * RATE)) / RATE
    return 0.3 * np.sin(2 * np.pi * 700 * time) * np.sin(4 * np.pi * time) ** 4


def chunks_of(chunker):
    while not chunker.is_done:
        if chunk := chunker.step():
            yield chunk


def cut(samples):
    blocks = np.array_split(samples.astype(np.float32), len(samples) // 7000 + 1)
    chunker = Chunker(iter(blocks), RATE, 30)
    chunks = [*chunks_of(chunker)]
    assert chunker.seconds == len(samples) / RATE
    return chunks


@pytest.mark.parametrize("level", [0, 1e-4, 0.003, 0.2])
def test_steady_sound_is_silence_however_loud(level):
    noise = np.random.default_rng(0).normal(0, level, 70 * RATE)
    assert cut(noise) == []
    assert cut(noise + level * np.sin(np.arange(len(noise)) * 2 * np.pi * 120 / RATE)) == []


@pytest.mark.parametrize("seed", range(20))
def test_all_speech_is_kept_in_its_place_however_quiet(seed):
    rng = np.random.default_rng(seed)
    parts = [f(rng.uniform(0.3, 50)) for f in (babble, lambda s: np.zeros(int(s * RATE))) * 3]
    speech = np.concatenate(parts[seed % 2 :])
    samples = (speech + rng.normal(0, 0.03, len(speech))) * 10 ** rng.uniform(-3, 0)
    kept = np.zeros(len(samples), int)
    for start, chunk, _ in cut(samples):
        first = round(start * RATE)
        assert len(chunk) <= 30 * RATE
        assert (chunk == samples[first : first + len(chunk)].astype(np.float32)).all()
        kept[first : first + len(chunk)] += 1
    assert kept.max() == 1
    assert kept[abs(speech) > 0.01].all()
    assert kept.sum() < sum(map(len, parts[::2])) + 3 * 5 * RATE


def saved(samples, rate, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, **{"format": "WAV"} | options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG", "MP3"])
def test_any_rate_and_channels_are_decoded(format):
    time = np.arange(3 * 44_100) / 44_100
    stereo = np.stack([np.sin(2 * np.pi * 440 * time) / 2, 0 * time], 1)
    found = np.concatenate([*decoding.samples(saved(stereo, 44_100, format=format), RATE)])
    assert len(found) == pytest.approx(3 * RATE, abs=RATE / 10)
    assert abs(np.fft.rfft(found[: 2 * RATE])).argmax() == 2 * 440


@pytest.mark.parametrize(
    "gains",
    [(1, 1), (1, -1), (-0.6, 1), (1, 1, -1, -1), *np.eye(6), np.eye(9)[8]],
    ids=lambda gains: ",".join(f"{gain:g}" for gain in gains),
)
def test_no_channel_is_lost_or_cancels_another(gains):
    speech, hum = babble(3), 0.2 + 0.1 * np.sin(np.arange(3 * RATE) * 2 * np.pi * 50 / RATE)
    file = saved(np.outer(speech, gains) + hum[:, None], RATE)
    found = np.concatenate([*decoding.samples(file, RATE)])
    assert abs(found @ speech / (speech @ speech)) > 0.3


def test_a_low_rate_is_not_resampled_all_at_once():
    sizes = [*map(len, decoding.samples(saved(np.zeros(1200), 2), RATE))]
    assert sum(sizes) == pytest.approx(600 * RATE, rel=0.01)
    assert max(sizes) <= 30 * RATE


def test_files_as_people_have_them():
    def seconds(data):
        return sum(map(len, decoding.samples(io.BytesIO(data), RATE))) / RATE

    with soundfile.SoundFile(file := io.BytesIO(), "w", RATE, 1, format="WAV") as writer:
        writer.title = "Cafe"
        writer.write(babble(2))
    assert seconds(file.getvalue().replace(b"Cafe", "Café".encode("latin-1"))) == 2
    mp3 = saved(babble(4), RATE, format="MP3").read()
    middle = len(mp3) // 2
    assert seconds(mp3[:middle] + bytes(600) + mp3[middle + 600 :]) > 3
    assert seconds(mp3 + saved(np.stack([babble(4)] * 2, 1), 2 * RATE, format="MP3").read()) > 5.5


def test_bad_audio_is_refused_by_name(monkeypatch, tmp_path):
    def refusal(file):
        with pytest.raises(VLLMValidationError) as caught:
            [*decoding.samples(file, RATE)]
        return str(caught.value)

    assert "Invalid or unsupported" in refusal(io.BytesIO(b"noise"))
    assert "NaN" in refusal(saved(np.full(RATE, np.nan), RATE, subtype="FLOAT"))
    (tmp_path / "a.wav").write_bytes(saved(babble(1), RATE).read())
    monkeypatch.chdir(tmp_path)
    assert "Invalid or unsupported" in refusal(io.BytesIO(b"ffconcat version 1.0\nfile a.wav\n"))
    assert "longer than 14,400 seconds" in refusal(saved(np.zeros(14_401 * 100), 100))
    monkeypatch.setenv("VLLM_MAX_AUDIO_DECODE_DURATION_S", "2")
    assert "longer than 2 seconds" in refusal(saved(np.zeros(3 * RATE), RATE))


def test_an_hour_is_never_held_whole():
    chunker = Chunker(itertools.repeat(babble(1).astype(np.float32), 3600), RATE, 30)
    tracemalloc.start()
    try:
        assert sum(len(chunk.samples) for chunk in chunks_of(chunker)) == 3600 * RATE
        assert tracemalloc.get_traced_memory()[1] < 3600 * RATE * 4 / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", range(30))
def test_time_warping_finds_the_best_path(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=rng.integers(1, 6, 2))

    def paths(row, frame, firsts):
        if row == len(scores) or frame == scores.shape[1]:
            return
        firsts = firsts if len(firsts) > row else [*firsts, frame]
        if (row + 1, frame + 1) == scores.shape:
            yield scores[row, frame], firsts
        for down, right in (0, 1), (1, 0), (1, 1):
            for total, found in paths(row + down, frame + right, firsts):
                yield scores[row, frame] + total, found

    assert words.first_frames(scores) == max(paths(0, 0, []))[1]


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        (
            ' "Well, it\'s 3.5 - antidisestablishment!"',
            "en",
            ["Well", "it's", "3.5", "antidisestablishment"],
        ),
        ("鬱蒼。", "ja", ["鬱", "蒼"]),
    ],
)
def test_words_are_whole_and_bare(text, language, expected):
    tokenizer = AutoTokenizer.from_pretrained("openai/whisper-tiny")
    tokens = tokenizer.encode(text, add_special_tokens=False)
    found = words.split(tokenizer, tokens, language)
    assert [word for word, _, _ in found] == expected
    assert [tokenizer.decode(tokens[first:end]).strip() for _, first, end in found] == expected


def test_only_notes_of_silence_are_dropped():
    assert (
        without_notes(" Yes. [BLANK_AUDIO] ( silence ) Silence! [Music]")
        == " Yes. Silence! [Music]"
    )


def test_a_stream_never_takes_back_its_text():
    start = " It was a bright cold day, and then it was not."
    for end in " [BLANK_", " ( sil", " \ufffd", " ":
        assert settled(start + end) == start
    assert settled(f"{start} [Music] So") == f"{start} [Music] So"
    assert settled(" Thank you.") == ""


@pytest.mark.parametrize("hiss", [0, 0.02])
@pytest.mark.parametrize("loudness", [1, 0.003])
def test_a_word_keeps_no_pause_and_none_of_its_neighbour(loudness, hiss):
    samples = np.concatenate([babble(1), np.zeros(3 * RATE), babble(1)])
    samples += np.random.default_rng(0).normal(0, hiss, len(samples))
    levels = pauses.levels(samples * loudness, RATE)
    assert pauses.word_frames(levels, 12, 208) == pytest.approx((12, 50), abs=5)
    assert pauses.word_frames(levels, 42, 240) == pytest.approx((200, 240), abs=5)
    assert pauses.word_frames(levels, 0, 55) == (0, 55)


def prompts_of(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return Prompts(tokenizer, ModelConfig(model)), tokenizer


@pytest.mark.parametrize(
    ("model", "settings", "count"),
    [
        ("openai/whisper-tiny", {"language": "en", "task": "transcribe"}, 99),
        ("openai/whisper-tiny.en", {}, 1),
    ],
)
def test_a_transcript_opens_as_in_transformers(model, settings, count):
    prompts, tokenizer = prompts_of(model)
    tokenizer.set_prefix_tokens(**settings)
    assert prompts.start("en", "transcribe") == tokenizer.prefix_tokens
    assert len(prompts.languages) == count


def test_the_context_is_the_hotwords_and_the_end_of_the_prompt():
    prompts, tokenizer = prompts_of("openai/whisper-tiny")
    assert prompts.context("", " ") == []
    assert prompts.context("", "Hello.") == [*tokenizer.get_prompt_ids("Hello.", None)]
    mark, *tokens = prompts.context("Jon, Marc", "and " * 100_000 + "<|1.00|> <|en|>")
    assert (tokenizer.decode([mark]), len(tokens)) == ("<|startofprev|>", 223)
    assert prompts.decode(tokens).startswith(" Jon, Marc. and and")
    assert prompts.decode(tokens).endswith(" <|en|>")
    assert max(tokens) < tokenizer.eos_token_id
