"""What a client and the log see during a long prefill. A file holds each step until it is due."""

import contextlib
import re

import pytest
import requests

from tests.engine.http import eventually, post
from tests.engine.parity import SMOL
from tests.engine.servers import launch

pytestmark = pytest.mark.plain_steps

STEP = 64
GATED_WORKER = """
import time
from pathlib import Path

from hw_plugin.features.long_waits import prefill_progress
from hw_plugin.worker.worker import HwWorker

prefill_progress._EVERY_SECONDS = 0
HERE = Path(__file__).parent


class Gated(HwWorker):
    def execute_model(self, step):
        if step.total_num_scheduled_tokens:
            with (HERE / "steps").open("a") as steps:
                steps.write(".")
            while (HERE / "closed").exists():
                time.sleep(0.02)
        return super().execute_model(step)
"""


def bodies(seed):
    text = f"{seed} " + "word " * (30 * STEP)
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": 2}
    return {
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/completions": {"prompt": text, "max_tokens": 2},
        "/v1/responses": {"input": text, "max_output_tokens": 2},
    }


@contextlib.contextmanager
def gated(folder, **env):
    (folder / "gated.py").write_text(GATED_WORKER)
    flags = f"--worker-cls gated.Gated --max-num-batched-tokens {STEP} --max-num-seqs 4"
    env |= {"PYTHONPATH": str(folder)}
    with launch(SMOL, *flags.split(), "--sse-keep-alive-interval", "1", env=env) as server:
        server.wait_until_healthy()
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gate")


@pytest.fixture(scope="module")
def server(folder):
    with gated(folder) as started:
        yield started


@pytest.mark.parametrize("route", bodies(""))
def test_a_waiting_stream_is_kept_alive_and_a_client_that_leaves_stops_it(server, folder, route):
    (folder / "closed").touch()
    (steps := folder / "steps").write_text("")
    with post(server.url, route, model=SMOL, stream=True, **bodies(route)[route]) as reply:
        assert reply.status_code == 200
        expected, lines = (
            b"event: ping" if "mess" in route else b": keep-alive",
            reply.iter_lines(1),
        )
        for _ in range(2):
            assert expected in lines
        eventually(steps.read_text)
    # The server has seen the first connection close by the time that it answers another.
    for _ in range(3):
        requests.get(f"{server.url}/health", timeout=60).raise_for_status()
    (folder / "closed").unlink()
    post(server.url, prompt="Hi", max_tokens=1).raise_for_status()
    assert len(steps.read_text()) <= 4  # Two of its own at most, and those of the last request.


def test_the_log_follows_a_long_prefill(server):
    body = bodies("whole")["/v1/completions"]
    total = post(server.url, timeout=300, **body).json()["usage"]["prompt_tokens"]
    done = re.findall(
        rf"Prefill: (\d+) of {total} tokens, about \d+ s left", server.log.read_text()
    )
    assert [*map(int, done)][-(total // STEP) :] == [*range(STEP, total, STEP)]


@pytest.mark.full
def test_without_the_hijacks_a_long_prompt_is_silent(tmp_path):
    off = {f"HW_PLUGIN_HIJACK_{name}": "0" for name in ("KEEP_ALIVE", "PREFILL_PROGRESS")}
    with gated(tmp_path, **off) as server:
        (tmp_path / "closed").touch()
        route = "/v1/responses"
        reply = post(server.url, route, timeout=4, stream=True, **bodies("")[route])
        with pytest.raises(requests.ConnectionError, match="timed out"):
            assert b": keep-alive" not in reply.iter_lines(1)
        (tmp_path / "closed").unlink()
        post(server.url, timeout=300, **bodies("")["/v1/completions"]).raise_for_status()
        assert "Prefill:" not in server.log.read_text()
