"""`hw-plugin serve`, against a `vllm serve` of the same model, and with two models busy at once."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests
from vllm.utils.network_utils import get_open_port

from .harness import OURS, Result, turns
from .server import Server, running, serving

_OTHERS: dict[str, tuple[str, dict[str, Any]]] = {
    "sentence-transformers/all-MiniLM-L6-v2": ("/v1/embeddings", {"input": "Hello"}),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("/rerank", {"query": "Hello", "documents": ["Hi"]}),
}
_DIRECT, _TWIN, _TOKENS = "vllm serve", "twin", 400


@contextmanager
def _front(arguments: argparse.Namespace) -> Iterator[Server]:
    flags = {"model": arguments.model, "dtype": arguments.dtype}
    flags |= {"quantization": arguments.quantization} if arguments.quantization else {}
    with tempfile.TemporaryDirectory() as folder:
        config, port = Path(folder, "models.yaml"), str(get_open_port())
        config.write_text(json.dumps({"models": [flags, flags | {"name": _TWIN}, *_OTHERS]}))
        command = [sys.executable, "-m", "hw_plugin_tools.cli", "serve", "--config", str(config)]
        with running([*command, "--port", port], f"http://127.0.0.1:{port}") as server:
            server.wait_until_healthy()
            yield server


def _arrivals(server: Server, model: str, tokens: int) -> list[tuple[float, int]]:
    """Streams a completion, and returns each event's arrival time and the tokens so far."""
    body: Any = {"model": model, "prompt": "Hello", "max_tokens": tokens, "stream": True}
    body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    marks, count = [], 0
    with requests.post(f"{server.url}/v1/completions", json=body, stream=True) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines(1 << 16):
            if line.startswith(b"data: {"):
                count += len(json.loads(line[6:])["choices"][0]["token_ids"])
                marks.append((time.perf_counter(), count))
    return marks


def _rate(marks: list[tuple[float, int]]) -> float:
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def _start(name: str, arguments: argparse.Namespace) -> tuple[float, float]:
    """Returns a new server's seconds to the first token, and its idle memory in MB."""
    start = time.perf_counter()
    direct = name == _DIRECT
    with serving(arguments) if direct else _front(arguments) as server:
        start = start if direct else time.perf_counter()
        seconds = _arrivals(server, arguments.model, 1)[0][0] - start
        for model, (route, body) in () if direct else _OTHERS.items():
            requests.post(server.url + route, json=body | {"model": model}).raise_for_status()
        return seconds, server.idle_megabytes()


def _together(front: Server, models: list[str]) -> float:
    """Streams from the models at once, and returns their total tokens a second while all ran."""
    with ThreadPoolExecutor(len(models)) as clients:
        streams = [*clients.map(lambda model: _arrivals(front, model, _TOKENS), models)]
    start, end = max(marks[0][0] for marks in streams), min(marks[-1][0] for marks in streams)
    return sum(_rate([mark for mark in marks if start <= mark[0] <= end]) for marks in streams)


def measure(arguments: argparse.Namespace) -> Result:
    notes = [
        "Our first token is timed from the request, and that of vllm serve from its command.",
        "Our memory is with an embedder and a reranker loaded too.",
        "The busy models are two servers of the one model, against the mean of their rates alone.",
    ]
    result, both = Result(notes=notes), [arguments.model, _TWIN]
    with _front(arguments) as front, serving(arguments) as direct:
        servers = {OURS: front, _DIRECT: direct}
        for server, model in ((direct, both[0]), *((front, model) for model in both)):
            _arrivals(server, model, _TOKENS // 4)
        rows = {
            "streamed decoding": {
                name: lambda server=server: _rate(_arrivals(server, both[0], _TOKENS))
                for name, server in servers.items()
            },
            "two models busy together": {
                OURS: lambda: _together(front, both),
                "alone": lambda: statistics.mean(_rate(_arrivals(front, x, _TOKENS)) for x in both),
            },
        }
        result.race(arguments.rounds, "tok/s", rows)  # type: ignore[arg-type]
    for label, name, _ in turns(arguments.rounds, {"first token": dict.fromkeys(servers)}):
        seconds, megabytes = _start(name, arguments)
        result.add(label, "s", name, seconds)
        result.add("idle memory (PSS)", "MB", name, megabytes)
    return result
