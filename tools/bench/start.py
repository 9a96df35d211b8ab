"""From the command `vllm serve` to its first token, and what the idle server then holds."""

import argparse
import os
import time
from contextlib import suppress
from typing import Any

import requests
from vllm.utils.network_utils import get_open_port

from .harness import OURS, Result, turns
from .server import VLLM, precision_options, running

_LABEL = "command to first token"


def _start(command: tuple[str, ...], arguments: argparse.Namespace) -> tuple[float, float]:
    """Starts a server, and returns the seconds to its first token and its idle PSS in MB."""
    port = str(get_open_port())
    options = "--host", "127.0.0.1", "--port", port, *precision_options(arguments)
    start = time.perf_counter()
    with running(
        [*command, "serve", arguments.model, *options], f"http://127.0.0.1:{port}"
    ) as server:
        while server.process.poll() is None:
            with suppress(requests.ConnectionError):
                body: Any = {"prompt": "Hello", "max_tokens": 1}
                requests.post(f"{server.url}/v1/completions", json=body).raise_for_status()
                break
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        server.wait_until_healthy()
        time.sleep(2)
        held = (process.memory_full_info() for process in server.processes())
        return seconds, sum(memory.pss for memory in held) / 1e6


def measure(arguments: argparse.Namespace) -> Result:
    commands: dict[str, tuple[str, ...]] = {OURS: VLLM}
    if arguments.baseline:
        commands["baseline"] = (os.fspath(arguments.baseline),)
    for command in commands.values():
        _start(command, arguments)  # Downloads the weights, and fills vLLM's caches.
    result = Result(
        notes=["PSS leaves out this benchmark's share of the libraries that it maps too."]
    )
    for label, name, command in turns(arguments.rounds, {_LABEL: commands}):
        seconds, megabytes = _start(command, arguments)
        result.add(label, "s", name, seconds)
        result.add("idle memory (PSS)", "MB", name, megabytes)
    return result
