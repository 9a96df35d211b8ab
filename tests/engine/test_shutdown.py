"""Real signals to a real server."""

import contextlib
import json
import signal
import time
from pathlib import Path

import psutil
import pytest
import requests

from hw_plugin_tools.bench.server import launch
from tests.engine import tiny
from tests.engine.http import eventually, post

pytestmark = pytest.mark.plain_steps

full = pytest.mark.full
LENGTH = 200_000  # A stream of this many tokens outlasts any test.
ONE, TENSOR, DATA = (), ("--tensor-parallel-size", "2"), ("--data-parallel-size", "2")
RANKS = pytest.mark.parametrize(
    "ranks",
    [ONE, pytest.param(TENSOR, marks=full), pytest.param(DATA, marks=full)],
    ids=["tp1", "tp2", "dp2"],
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny.save(tmp_path_factory.mktemp("llama"), "llama", max_position_embeddings=LENGTH))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def family_of(server):
    """The processes that it has now. They are killed at the end, even if it has died first."""
    family = server.processes()
    try:
        yield family
    finally:
        for process in filter(is_alive, family):
            process.kill()


@contextlib.contextmanager
def serving(model, *options, env=None):
    with launch(model, "--skip-tokenizer-init", *options, env=env) as server:
        server.wait_until_healthy()
        with family_of(server) as family:
            yield server, family


def stream(server, tokens):
    reply = post(server.url, prompt=[5, 6], max_tokens=tokens, ignore_eos=True, stream=True)
    events = (line.removeprefix(b"data: ") for line in reply.iter_lines() if line)
    next(events)
    return events


def last_event(events):
    *_, last, done = events
    assert done == b"[DONE]"
    return json.loads(last)


def shared_files(family):
    mapped = {area.path for process in family for area in process.memory_maps()}
    return [Path(path) for path in mapped if path.startswith("/dev/shm/")]


def assert_nothing_is_left(family, files):
    eventually(lambda: not any(map(is_alive, family)))
    assert not [file for file in files if file.exists()]


def named(family, title):
    return next(process for process in family if title in " ".join(process.cmdline()))


@RANKS
def test_sigterm_drains_and_then_ends_what_remains(model, ranks):
    with serving(model, "--shutdown-timeout", "8", *ranks) as (server, family):
        files = shared_files(family)
        endless, short = stream(server, LENGTH - 2), stream(server, 200)
        server.process.terminate()
        eventually(lambda: requests.get(f"{server.url}/health").status_code == 503, 5)
        eventually(lambda: post(server.url, prompt=[5], max_tokens=1).status_code == 503, 5)
        assert last_event(short)["choices"][0]["finish_reason"] == "length"
        assert "shut down before" in last_event(endless)["error"]["message"]
        assert server.process.wait(60) == 0
        assert_nothing_is_left(family, files)
        assert "force killing" not in server.log.read_text()


@pytest.mark.parametrize(
    ("ranks", "victim"),
    [
        (ONE, "EngineCore"),
        pytest.param(TENSOR, "EngineCore", marks=full),
        pytest.param(TENSOR, "Worker_TP1", marks=full),
        pytest.param(DATA, "EngineCore_DP1", marks=full),
    ],
)
def test_the_server_fails_when_a_part_of_it_is_killed(model, ranks, victim):
    with serving(model, *ranks) as (server, family):
        files, events = shared_files(family), stream(server, LENGTH - 2)
        named(family, victim).kill()
        assert "error" in last_event(events)
        assert server.process.wait(60) == 1
        assert_nothing_is_left(family, files)


@RANKS
def test_nothing_outlives_sigkill_of_the_server(model, ranks):
    with serving(model, *ranks) as (server, family):
        files, _busy = shared_files(family), stream(server, LENGTH - 2)
        assert files or ranks != TENSOR
        server.process.kill()
        assert_nothing_is_left(family, files)


@full
@pytest.mark.parametrize("newest", ["EngineCore_DP0", "ApiServer_1"])
def test_nothing_outlives_sigkill_during_start_up(model, newest):
    with launch(model, "--skip-tokenizer-init", *DATA) as server:
        eventually(lambda: f"({newest} pid" in server.log.read_text(), 180)
        with family_of(server) as family:
            assert "startup complete" not in server.log.read_text()
            server.process.kill()
            assert_nothing_is_left(family, [])


@full
def test_the_drain_waits_for_a_request_that_has_not_reached_the_engine(model):
    with serving(model) as (server, _):

        def body():
            yield b'{"prompt": [5, 6], '
            requests.get(f"{server.url}/health")  # By its reply, the server has seen this one.
            server.process.terminate()
            eventually(lambda: requests.get(f"{server.url}/health").status_code == 503, 5)
            time.sleep(4)
            yield b'"max_tokens": 2}'

        headers = {"Content-Type": "application/json"}
        assert requests.post(f"{server.url}/v1/completions", data=body(), headers=headers).ok
        assert server.process.wait(60) == 0


@full
def test_an_idle_server_stops_cleanly_on_ctrl_c(model):
    with serving(model) as (server, family):
        for process in family:  # A terminal signals the whole group.
            process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text().partition("startup complete")[2]


@full
def test_without_the_hijack_a_dead_engine_is_a_success(model):
    with serving(model, env={"HW_PLUGIN_HIJACK_GRACEFUL_SHUTDOWN": "0"}) as (server, family):
        named(family, "EngineCore").kill()
        assert server.process.wait(60) == 0


@full
def test_without_the_hijack_the_engine_lives_on(model):
    with serving(model, env={"HW_PLUGIN_HIJACK_ORPHANS": "0"}) as (server, family):
        engine = named(family, "EngineCore")
        server.process.kill()
        with pytest.raises(AssertionError):
            eventually(lambda: not is_alive(engine), 10)
