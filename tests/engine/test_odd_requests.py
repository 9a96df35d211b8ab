"""No request kills an engine, gets a 500, hangs, or changes another's answer."""

import base64
import io
import itertools
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import torch
import transformers as hf
from PIL import Image
from scipy.io import wavfile

from tests.engine import tiny_media
from tests.engine.http import eventually, metric, post
from tests.engine.servers import launch
from tests.engine.sweep import Sweep, as_json
from tests.unit.test_fairness import optional_strings
from tests.unit.test_public_media import picture_site

full = pytest.mark.full
ENV = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
CHAT = "/v1/chat/completions"
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
# The tokenizer numbers it 320, and the model's vocabulary ends at 319.
BEYOND = "<beyond>"


def serve(model, *options):
    return launch(str(model), "--served-model-name", "m", *options, env=ENV)


def picture(seed, image=None):
    (image or tiny_media.image(seed)).save(file := io.BytesIO(), "png")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def asking(part, text="Hi"):
    return [{"role": "user", "content": [part, {"type": "text", "text": text}]}]


def pictured(text, seed=0):
    return asking(picture(seed), text)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    fillers = (f"<{n}>" for n in range(259, 320))
    folder = tiny_media.llava(tmp_path_factory.mktemp("llava"), *fillers, BEYOND)
    tools = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    with serve(folder, "--chat-template", TEMPLATE, "--max-num-seqs", "16", *tools) as started:
        started.wait_until_healthy()
        yield started


def test_no_route_fetches_a_picture_from_loopback(server):
    with picture_site() as site:
        chat = {"messages": asking({"type": "image_url", "image_url": {"url": site.url}})}
        source = {"type": "image", "source": {"type": "url", "url": site.url}}
        image = {"type": "input_image", "image_url": site.url, "detail": "auto"}
        for route, body in {
            **dict.fromkeys((CHAT, "/tokenize", "/invocations"), chat),
            "/v1/messages": {"messages": asking(source), "max_tokens": 1},
            "/v1/responses": {"input": [{"role": "user", "content": [image]}]},
        }.items():
            reply = post(server.url, route, model="m", **body)
            assert (reply.status_code, "--allowed-media-domains" in reply.text) == (400, True)
        assert not site.seen


def assert_idle(url):
    gauges = "vllm:num_requests_running", "vllm:num_requests_waiting"
    eventually(lambda: not any(metric(url, name) for name in gauges))
    assert requests.get(f"{url}/health").ok


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"n": 2, "seed": 2**63 - 1}, "seed"),
        ({"repetition_penalty": 1e39}, "repetition_penalty"),
        ({"bad_words": [BEYOND]}, "token 320"),
        ({"prompt": f"a{BEYOND}"}, "token 320"),
        ({"messages": pictured(BEYOND)}, "token 320"),
        ({"top_k": 2**64}, "top_k"),
        ({"structured_outputs": [0]}, "where an object must be"),
        ({"stop": ["\ud800"]}, "surrogate"),
        ({"request_id": "\ud800"}, "surrogate"),
        ({"allowed_token_ids": [64], "bad_words": ["a"]}, "bad_words"),
        ({"allowed_token_ids": [64], "structured_outputs": {"choice": ["b"]}}, "No token is left"),
        ({"structured_outputs": {"regex": "[^\\s\\S]"}}, "structured output"),
        ({"bad_words": ["ab " * 10**6]}, "bad_words may have"),
        ({"prompt": "ab " * 3_400_000, "truncate_prompt_tokens": 9}, "the most allowed"),
        ({"structured_outputs": {"regex": "a" * 2_000_000}}, "definition is over"),
        ({"prompt": [[]] * 2_000_000}, "commas and brackets"),
        ({"structured_outputs": {"json": optional_strings(20_000)}}, "too long to compile"),
        ({"prompt": ["ab " * 666_000] * 50, "truncate_prompt_tokens": 9}, "The texts have over"),
        ({"messages": asking(picture(0, Image.new("1", (12_000, 12_000))))}, "12000x12000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_its_cause(server, body, named):
    route, start = (CHAT, {}) if "messages" in body else ("/v1/completions", {"prompt": "Hi"})
    reply = post(server.url, route, **start | body)
    assert reply.status_code == (413 if named.startswith(("commas", "The texts")) else 400), (
        reply.text
    )
    assert named in reply.json()["error"]["message"]
    assert_idle(server.url)


def test_a_refused_request_does_not_spoil_its_image_for_the_next(server):
    messages = pictured("Hi", seed=5)
    assert post(server.url, CHAT, messages=messages, logit_bias={"999": 1}).status_code == 400
    assert post(server.url, CHAT, messages=messages, max_tokens=1).ok


def test_a_uuid_is_only_a_clients_name_for_what_it_sent(server):
    def answer(part, salt=None):
        options = {"max_tokens": 1, "temperature": 0, "logprobs": True, "cache_salt": salt}
        reply = post(server.url, CHAT, messages=asking(part), **options)
        return reply.json()["choices"][0]["logprobs"] if reply.ok else reply.status_code

    red, blue = (picture(0, Image.new("RGB", (64, 64), colour)) for colour in ("red", "blue"))
    named, alone = {"uuid": "x"}, {"type": "image_url", "image_url": None, "uuid": "x"}
    of_red, of_blue = answer(red | named, "a"), answer(blue)
    assert of_red != of_blue
    assert [answer(alone, salt) for salt in ("a", "b", None)] == [of_red, 400, 400]
    assert answer(blue | named, "b") == of_blue
    assert [answer(alone, salt) for salt in "ab"] == [of_red, of_blue]
    assert answer(blue | named, "a") == answer(alone, "a") == of_blue


@full
def test_eight_photos_of_50_megapixels_at_once(server):
    def ask(shade):
        photo = picture(0, Image.new("L", (8160, 6120), shade))
        return post(server.url, CHAT, messages=asking(photo), max_tokens=1).status_code

    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(ask, range(8))] == [200] * 8


def test_a_server_that_cannot_scale_says_so(server):
    assert post(server.url, "/scale_elastic_ep", new_data_parallel_size=2).status_code == 400


def test_what_is_just_within_the_limits_is_served(server):
    for body in (
        {"seed": 2**63 - 1},
        {"n": 2, "seed": 2**63 - 2, "top_k": 2**62},
        {"prompt": "\\ud800 \U0001f600", "repetition_penalty": 1e30},
        {"prompt": "ab " * 100_000, "truncate_prompt_tokens": 9},
    ):
        assert post(server.url, **{"prompt": "Hi", "max_tokens": 2} | body).ok
    assert post(server.url, CHAT, messages=pictured("Hi"), max_tokens=2).ok
    saved = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode("utf-16")
    assert requests.post(f"{server.url}/v1/completions", **as_json(0) | {"data": saved}).ok


def run_sweep(server, count, good, canary, encode=lambda path, body: as_json(body)):
    url, done = server.url, threading.Event()
    sweep = Sweep(requests.get(f"{url}/openapi.json").json(), random.Random(count))

    def send(request):
        method, path, body = request
        address = url + re.sub(r"{.*?}", "x", path)
        try:
            reply = requests.request(method, address, timeout=120, **encode(path, body))
        except requests.RequestException as error:
            return f"{request!a}: {error!r}"
        # A stream has sent its 200 before its error.
        if reply.status_code == 500 or re.search(r'"code": ?500\b|InternalServerError', reply.text):
            return f"{request!a}: {reply.text[-300:]!a}"
        return reply.ok

    def sing():
        answers = [canary()]
        while not done.is_set():
            answers.append(canary())
        return answers

    alone = canary()
    with ThreadPoolExecutor(5) as pool:
        songs = pool.submit(sing)
        results = list(pool.map(send, itertools.islice(sweep.requests(good), count)))
        done.set()
    faults = [result for result in results if isinstance(result, str)]
    assert not faults, "\n".join(faults)
    assert results.count(True) > count / 10  # Or few would have reached the engine.
    assert songs.result() == [alone] * len(songs.result())
    assert_idle(url)


@pytest.mark.parametrize("count", [500, pytest.param(2500, marks=full)])
def test_a_sweep_of_generation(server, count):
    short, said = {"model": "m", "max_tokens": 4}, [{"role": "user", "content": "Hi"}]
    good = {
        "/v1/completions": short | {"prompt": "Hi"},
        CHAT: short | {"messages": pictured("Hi")},
        f"{CHAT}/batch": short | {"messages": [said, said]},
        "/v1/responses": {"model": "m", "input": "Hi", "max_output_tokens": 4},
        "/v1/messages": short | {"messages": said},
        "/v1/messages/count_tokens": {"model": "m", "messages": said},
        "/tokenize": {"prompt": "Hi"},
        "/detokenize": {"tokens": [5]},
    }

    def canary():
        options = {"seed": 1, "logprobs": 3, "ignore_eos": True, "max_tokens": 150}
        return post(server.url, prompt="Sing. " * 17, **options).json()["choices"]

    run_sweep(server, count, good, canary)


@full
@pytest.mark.parametrize("model", [hf.BertModel, hf.BertForSequenceClassification])
def test_a_sweep_of_pooling(tmp_path, model):
    torch.manual_seed(0)
    model(hf.BertConfig(**tiny_media.TEXT, num_labels=1)).save_pretrained(tmp_path)
    tiny_media.tokenizer(ends_text=True).save_pretrained(tmp_path)
    good = {route: {"input": "Hi"} for route in ("/v1/embeddings", "/pooling", "/classify")}
    for version in ("", "/v1", "/v2"):
        good[f"{version}/score"] = {"text_1": "a", "text_2": "b"}
        good[f"{version}/rerank"] = {"query": "a", "documents": ["b", "c"]}
    with serve(tmp_path, "--chat-template", TEMPLATE) as server:
        server.wait_until_healthy()
        run_sweep(
            server,
            400,
            good,
            lambda: post(server.url, "/pooling", input="Sing. " * 40).json()["data"],
        )


def wav(samples):
    wavfile.write(file := io.BytesIO(), 16000, np.asarray(samples, np.float32))
    return {"file": ("a.wav", file.getvalue())}


@full
def test_nan_audio_and_a_sweep_of_speech():
    sound, route = wav(tiny_media.audio(0)[0]), "/v1/audio/transcriptions"
    # vLLM samples again, at higher temperatures, where a greedy transcription is unlikely.
    short = {"language": "en", "max_completion_tokens": 4, "seed": 0}

    def encode(path, body):
        if not (path.startswith("/v1/audio") and isinstance(body, dict)):
            return as_json(body)
        fields = {name: str(value).encode(errors="surrogatepass") for name, value in body.items()}
        return {"data": fields, "files": sound}

    with serve("openai/whisper-tiny") as server:
        server.wait_until_healthy()
        reply = requests.post(server.url + route, short, files=wav([np.nan] * 16000))
        assert reply.status_code == 400, reply.text
        # The second wording is that of vLLM 0.36, whose own check comes before ours.
        assert re.search("audio (at index 0 holds|contains) NaN", reply.text)
        good = dict.fromkeys((route, "/v1/audio/translations"), short)
        run_sweep(
            server,
            80,
            good,
            lambda: requests.post(server.url + route, short, files=sound).json()["text"],
            encode,
        )
