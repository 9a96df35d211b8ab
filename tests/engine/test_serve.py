"""`hw-plugin serve`: real models behind one port."""

import contextlib
import http.client
import io
import json
import os
import random
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import requests
import soundfile
import yaml
from vllm.utils.network_utils import get_open_port

from hw_plugin_tools.bench.server import running
from tests.engine import tiny
from tests.engine.http import ALLOW_LISTED, assert_refuses_web_pages, eventually, metric, post
from tests.engine.parity import SMOL
from tests.engine.test_mistakes import is_alive, with_a_stray_weight
from tests.engine.test_speech import RATE, sound

pytestmark = pytest.mark.plain_steps

full = pytest.mark.full
COMMAND = sys.executable, "-m", "hw_plugin_tools.cli", "serve"
MODELS = {
    "chat": {"model": SMOL, "aliases": ["small"], "max-model-len": 2048},
    "embed": {"model": "sentence-transformers/all-MiniLM-L6-v2"},
    "rerank": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"},
    "speech": {"model": "openai/whisper-tiny", "max-num-seqs": 4},
}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"model": "chat", "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}


def config_of(folder, models):
    entries = [{"name": name} | entry for name, entry in models.items()]
    (folder / "models.yaml").write_text(yaml.safe_dump({"models": entries}))
    return str(folder / "models.yaml")


@contextlib.contextmanager
def front(folder, models, *flags, **env):
    port = str(get_open_port())
    command = [*COMMAND, "--port", port, "--config", config_of(folder, models), *flags]
    with running(command, f"http://127.0.0.1:{port}", env) as server:
        server.wait_until_healthy()
        yield server
        print(server.log.read_text()[-6000:])


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("a_name_that_leaves_no_room_for_a_socket_" * 2)


@pytest.fixture(scope="module")
def server(tmp_path_factory, temporary):
    folder = tmp_path_factory.mktemp("front")
    broken = {"model": str(with_a_stray_weight(folder / "broken")), "skip-tokenizer-init": True}
    models = MODELS | {"broken": broken}
    env = {"HW_PLUGIN_PROMPT_CACHE": str(folder / "prompts"), "TMPDIR": str(temporary)}
    with front(folder, models, "--memory-gib", "1.4", *ALLOW_LISTED, **env) as started:
        yield started


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def loaded(server):
    cards = requests.get(f"{server.url}/v1/models", timeout=60).json()["data"]
    return {card["id"] for card in cards if card["loaded"]}


def engines(server):
    return [each for each in server.processes() if is_alive(each) and "Engine" in each.name()]


def test_a_request_can_load_only_what_is_listed(server):
    assert [card.id for card in client_of(server).models.list()] == [
        *("chat", "small", "embed", "rerank", "speech", "broken")
    ]
    for name in (SMOL, "Chat", "/etc"):
        reply = post(server.url, model=name, prompt="Hi")
        assert reply.status_code == 404
        assert "These exist: 'chat', 'small', 'embed'" in reply.json()["error"]["message"]
    assert post(server.url, prompt="Hi").status_code == 400
    for body in (b'{"model": ', b'{"model": 3}', b'{"x": ' + b"[" * 100_000):
        assert requests.post(f"{server.url}/v1/completions", body, timeout=60).status_code == 400
    assert not loaded(server)
    assert not engines(server)


def test_only_listed_web_pages_may_call_it(server):
    assert_refuses_web_pages(server.url)


def test_each_model_has_its_context_before_it_is_loaded(server):
    client = client_of(server)
    expected = {"chat": 2048, "small": 2048, "embed": 256, "rerank": 512, "speech": 448}
    eventually(lambda: client.models.retrieve("speech").max_model_len, 300)
    assert expected.items() <= {x.id: x.max_model_len for x in client.models.list()}.items()
    with pytest.raises(openai.NotFoundError, match="These exist: 'chat'"):
        client.models.retrieve(SMOL)
    assert not loaded(server)


def test_four_kinds_of_model_take_turns_in_memory_and_lose_no_request(server):
    client = client_of(server)

    def chat():
        events = client.chat.completions.create(
            model="small", messages=QUESTION, temperature=0, max_tokens=12, stream=True
        )
        return "Paris" in "".join(event.choices[0].delta.content or "" for event in events)

    def embed():
        return len(client.embeddings.create(model="embed", input="Hi").data[0].embedding) == 384

    def rerank():
        body = {"model": "rerank", "query": "Paris?", "documents": ["A cat.", "Paris is a city."]}
        return client.post("/rerank", body=body, cast_to=object)["results"][0]["index"] == 1

    def speech():
        soundfile.write(wav := io.BytesIO(), sound(2, 900), RATE, format="WAV")
        said = client.audio.transcriptions.create(
            model="speech", file=("a.wav", wav.getvalue()), extra_body={"max_completion_tokens": 4}
        )
        return said.usage.seconds == 2

    jobs = [chat, embed, rerank, speech] * 3
    random.Random(0).shuffle(jobs)
    with ThreadPoolExecutor(8) as clients:
        assert all([*clients.map(lambda job: job(), jobs)])
    log = server.log.read_text()
    assert log.count("to make room for") >= 2
    assert "Traceback" not in log
    assert len(loaded(server) - {"small"}) <= 2


def test_a_conversation_resumes_after_its_model_has_been_put_away(server):
    def ask(**options):
        return client_of(server).responses.create(model="chat", max_output_tokens=4, **options)

    first = ask(input="Count these words. " + "word " * 400)
    unload_chat(server)
    second = ask(input="Go on.", previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens >= 400
    assert client_of(server).responses.retrieve(second.id).output_text == second.output_text


def unload_chat(server):
    post(server.url, "/v1/embeddings", timeout=300, model="embed", input="Hi").raise_for_status()
    post(server.url, "/tokenize", timeout=300, model="speech", prompt="Hi").raise_for_status()
    assert "chat" not in loaded(server)


@pytest.mark.full
def test_a_client_that_stops_reading_blocks_no_other_model_and_a_reload_samples_anew(server):
    def sample():
        asked = ENDLESS | {"max_tokens": 20, "temperature": 2}
        return post(server.url, timeout=300, **asked).json()["choices"][0]["text"]

    unload_chat(server)
    first = sample()
    stalled = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=300)
    stalled.connect()
    stalled.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    # Every event has the request's id, so these are far more than the sockets' buffers hold.
    asked = ENDLESS | {"max_tokens": 40, "n": 8, "stream": True, "request_id": "x" * 100_000}
    stalled.request(
        "POST", "/v1/completions", json.dumps(asked), {"Content-Type": "application/json"}
    )
    reply = stalled.getresponse()
    unload_chat(server)
    events = reply.read()
    assert len(events) > 16 << 20
    assert events.endswith(b"data: [DONE]\n\n")
    assert sample() != first


def test_sockets_go_with_their_model_and_survive_a_cleaner(server, temporary):
    assert post(server.url, timeout=300, model="chat", prompt="Hi", max_tokens=1).ok
    folders = {path.parent for path in temporary.rglob("*") if path.is_socket()}
    assert folders == {*temporary.glob("hw-plugin-*")}
    assert len(folders) == len(loaded(server) - {"small"})
    for path in temporary.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert post(server.url, timeout=300, model="chat", prompt="Hi", max_tokens=1).ok
    unload_chat(server)


@pytest.mark.full
def test_metrics_are_labelled_and_a_client_that_leaves_cancels_its_request(server):
    def running_requests():
        return metric(server.url, "vllm:num_requests_running", model="chat")

    def generated():
        return metric(server.url, "vllm:generation_tokens_total", model="chat")

    with post(server.url, timeout=300, stream=True, **ENDLESS) as reply:
        lines = reply.iter_lines()
        assert next(line for line in lines if line.startswith(b"data:"))
        before = generated()
        eventually(running_requests)
    eventually(lambda: not running_requests())
    assert generated() - before < 1500
    assert metric(server.url, "hw_plugin:model_loaded", model="chat") == 1
    assert metric(server.url, "hw_plugin:model_loaded", model="broken") == 0


def test_a_model_that_does_not_load_fails_its_own_requests_each_time(server):
    for _ in range(2):
        reply = post(server.url, timeout=300, model="broken", prompt=[1, 2])
        assert reply.status_code == 503
        assert "it has weights for 'extra'" in reply.json()["error"]["message"]
    assert server.log.read_text().count("The server of broken has failed") == 2


@pytest.mark.full
def test_a_model_that_dies_fails_its_stream_and_starts_again(server):
    def kill_engines():
        for engine in (killed := engines(server)):
            engine.kill()
        eventually(lambda: not any(map(is_alive, killed)))

    events = client_of(server).completions.create(
        model="chat", prompt="Hi", max_tokens=2000, stream=True, extra_body={"ignore_eos": True}
    )
    next(events)
    kill_engines()
    with pytest.raises(openai.APIError, match=r"(?i)engine"):
        list(events)
    assert post(server.url, timeout=300, model="chat", prompt="Hi", max_tokens=1).ok
    kill_engines()  # While idle, and the next request comes at once.
    assert post(server.url, timeout=300, model="chat", prompt="Hi", max_tokens=1).ok


def test_sigterm_drains(server, temporary):
    family = server.processes()
    with post(server.url, timeout=300, stream=True, **ENDLESS | {"max_tokens": 60}) as reply:
        server.process.terminate()
        assert [line for line in reply.iter_lines() if line][-1] == b"data: [DONE]"
    assert server.process.wait(60) == 0
    assert not [path for path in temporary.rglob("*") if path.is_socket()]
    eventually(lambda: not any(map(is_alive, family)))


@full
def test_the_key_idling_keep_alives_and_sigkill(tmp_path):
    folder = tiny.save(tmp_path / "tiny", "llama")
    models = {"tiny": {"model": str(folder), "skip-tokenizer-init": True}}
    flags = "--api-key", "secret", "--host", "127.0.0.1", "--idle-seconds", "3"
    with front(tmp_path, models, *flags, TMPDIR=f"{tmp_path.parent}") as server:
        for path in ("/", "/v1/models", "/metrics", "/version"):
            assert requests.get(server.url + path, timeout=60).status_code == 401
        client = client_of(server, "secret")
        (zygote,) = (x for x in server.processes() if "forkserver" in " ".join(x.cmdline()))
        assert zygote.num_threads() == 1
        zygote.suspend()
        asked = {"prompt": [1, 2], "max_tokens": 2, "stream": True}
        options = {"headers": {"Authorization": "Bearer secret"}, "stream": True, "timeout": 300}
        lines = requests.post(f"{server.url}/v1/completions", json=asked, **options).iter_lines(1)
        assert next(lines) == b": keep-alive"
        zygote.resume()
        assert b"data: [DONE]" in [*lines]
        assert anthropic.Anthropic(base_url=server.url, api_key="secret").models.retrieve("tiny").id
        eventually(lambda: not next(iter(client.models.list())).loaded)
        assert not engines(server)
        client.completions.create(model="tiny", prompt=[1], max_tokens=1)
        family = server.processes()
        listening = [c for x in family[1:] for c in x.net_connections() if c.status == "LISTEN"]
        assert all(connection.laddr.ip in ("127.0.0.1", "::1") for connection in listening)
        server.process.kill()
        eventually(lambda: not any(map(is_alive, family)))
    assert not [*tmp_path.parent.glob("hw-plugin-*")]


def refusal(folder, entry, **env):
    config = config_of(folder, {"chat": {"model": SMOL} | entry})
    command = [*COMMAND, "--port", str(get_open_port()), "--config", config]
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


@full
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"max-modle-len": 3}, "In the flags of chat: unrecognized arguments: --max-modle-len"),
        ({"host": "0.0.0.0"}, "--host cannot be set for one model"),
    ],
)
def test_a_bad_flag_is_refused_before_the_port_opens(tmp_path, entry, message):
    assert message in refusal(tmp_path, entry)


@full
def test_without_the_hijack_it_is_refused(tmp_path):
    said = refusal(tmp_path, {}, HW_PLUGIN_HIJACK_MODEL_ADMISSION="0")
    assert "without the hijack model_admission" in said
