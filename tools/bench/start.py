"""From the command `vllm serve` to its first token, and what the idle server then holds."""

import argparse
import os
import time
from contextlib import suppress
from typing import Any

import requests

from .harness import OURS, Result, turns
from .server import VLLM, launch, precision_options

_LABEL = "command to first token"


def _start(command: tuple[str, ...], arguments: argparse.Namespace) -> tuple[float, float]:
    """Starts a server, and returns the seconds to its first token and its idle PSS in MB."""
    start = time.perf_counter()
    with launch(arguments.model, *precision_options(arguments), vllm=command) as server:
        while server.process.poll() is None:
            with suppress(requests.ConnectionError):
                body: Any = {"prompt": "Hello", "max_tokens": 1}
                requests.post(f"{server.url}/v1/completions", json=body).raise_for_status()
                break
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        server.wait_until_healthy()
        return seconds, server.idle_megabytes()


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
