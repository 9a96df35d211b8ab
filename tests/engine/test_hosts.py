"""One engine across two network namespaces, started by the commands in the manual."""

import contextlib
import os
import re
import secrets
import shlex
import sys
import time
from pathlib import Path

import pytest
import requests
from huggingface_hub import snapshot_download

from hw_plugin import Refusal
from hw_plugin_tools.bench.server import running
from tests.engine.hosts import two_hosts
from tests.engine.http import assert_scores, eventually, post
from tests.engine.parity import TEXTS, reference_logprobs

PAGE = (Path(__file__).parents[2] / "docs/parallelism.md").read_text()
_, FIRST, SECOND, RAY_HEAD, RAY_OTHER, RAY_SERVE = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)
MODEL, URL = "openai-community/gpt2", "http://127.0.0.1:8000"
# The manual's promise is 30 seconds. The rest is for a machine that is short of cores.
PATIENCE = 60

pytestmark = pytest.mark.full


@pytest.fixture
def start():
    weights = snapshot_download(
        MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    reference_logprobs(MODEL, [0])  # Loads it while the hub is within reach.
    token = secrets.token_hex(32)
    with contextlib.ExitStack() as stack:
        try:
            nodes = stack.enter_context(two_hosts())
        except Refusal as refusal:
            pytest.skip(str(refusal))

        def start(index, command, *more, whole_machine=False):
            command = (
                command.replace("\\\n", "").replace("$MODEL", weights).replace("eth0", "link0")
            )
            env = {
                "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
                "VLLM_CPU_KVCACHE_SPACE": "1",
                "PYTHONUNBUFFERED": "1",
                "RAY_AUTH_TOKEN": token,
                "RAY_USAGE_STATS_ENABLED": "0",
            }
            # This thread is on the first host's network already.
            words = [
                *([] if whole_machine else nodes[index].prefix),
                "env",
                *shlex.split(command.replace("10.0.0.", "10.231.0.")),
                *more,
            ]
            server = stack.enter_context(running(words, URL, env))
            stack.callback(lambda: print(server.log.read_text()[-5000:]))
            return server

        start.nodes = nodes
        stack.enter_context(nodes[0].entered())
        yield start


def check_parity():
    fixed = {"temperature": 0, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    reply = post(URL, prompt=TEXTS, max_tokens=12, **fixed)
    assert reply.ok, reply.text
    assert_scores(*reply.json()["choices"], model=MODEL)


def check_that_a_request_ends(fault):
    body = {"prompt": "Hello", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    lines = post(URL, timeout=PATIENCE, **body).iter_lines()
    next(lines)
    fault()
    began, last = time.monotonic(), b""
    with contextlib.suppress(requests.exceptions.ChunkedEncodingError):
        last = b"".join(lines)
    print(f"The request ended after {time.monotonic() - began:.0f} s.")
    assert b'"error"' in last


def kill(server):
    for process in server.processes():
        process.kill()


def test_tensor_parallel_with_overlap_and_then_a_cut_link(start):
    overlap = "--enable-dbo", "--dbo-decode-token-threshold=2", "--dbo-prefill-token-threshold=8"
    servers = start(0, FIRST, *overlap), start(1, SECOND, *overlap)
    servers[0].wait_until_healthy()
    assert "gloo, between 2 hosts" in servers[0].log.read_text()
    check_parity()
    check_that_a_request_ends(start.nodes[1].unplug)
    eventually(lambda: all(server.process.poll() is not None for server in servers), PATIENCE)
    assert "silent for 20 seconds" in servers[1].log.read_text()


@pytest.mark.parametrize("sizes", ["-pp 2", "-tp 4"])
def test_other_layouts_and_then_a_killed_host(start, sizes):
    first, second = (
        command.replace("--tensor-parallel-size 2", sizes) for command in (FIRST, SECOND)
    )
    head, other = start(0, first), start(1, second)
    head.wait_until_healthy()
    check_parity()
    check_that_a_request_ends(lambda: kill(other))


def test_a_ray_cluster_and_then_a_killed_host(start):
    small = "--block", "--object-store-memory=100000000"
    # Declared roomy, so that the ranks would fit on the first host if they were packed.
    head = start(0, RAY_HEAD, *small, "--num-cpus=4")
    eventually(lambda: "Ray runtime started" in head.log.read_text())
    other = start(1, RAY_OTHER, *small)
    eventually(lambda: "Ray runtime started" in other.log.read_text())
    server = start(0, RAY_SERVE)
    server.wait_until_healthy()
    check_parity()
    assert "gloo, between 2 hosts" in server.log.read_text()
    check_that_a_request_ends(lambda: kill(other))


def test_ray_on_one_host(start):
    """Ray listens on every interface, so this too runs in a namespace."""
    server = start(0, f"RAY_ADDRESS=local {RAY_SERVE}", whole_machine=True)
    server.wait_until_healthy()
    check_parity()
    assert "through shared memory" in server.log.read_text()
