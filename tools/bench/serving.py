"""Streamed decoding through `vllm serve`, as `vllm bench serve` sees it, against offline."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from hw_plugin import Refusal

from .offline import Offline
from .report import OURS, Result, rounds
from .server import VLLM, Server, launch
from .workloads import WORKLOADS, Workload


def _served_rate(server: Server, model: str, work: Workload) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "--base-url": server.url,
            "--model": model,
            "--dataset-name": "random",
            "--random-input-len": work.prompt,
            "--random-output-len": work.decode + 1,
            "--num-prompts": work.requests,
            "--temperature": 0,
            "--result-dir": folder,
        }
        command = [*VLLM, "bench", "serve", "--ignore-eos", "--save-result", "--save-detailed"]
        command += (str(word) for pair in options.items() for word in pair)
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise Refusal(f"vllm bench serve failed. Its last words:\n{done.stderr[-800:]}")
        report = json.loads(next(Path(folder).iterdir()).read_text())
    # The last request to start decoding is the one that no other's prompt interrupts.
    _, gaps = max(zip(report["ttfts"], report["itls"], strict=True))
    return work.requests * work.decode / sum(gaps)


def measure(arguments: argparse.Namespace) -> Result:
    works = {WORKLOADS[name].label: WORKLOADS[name] for name in ("decode", "decode16")}
    offline, result = Offline(arguments.model, arguments.dtype), Result()
    with launch(
        arguments.model, "--dtype", arguments.dtype, "--no-enable-prefix-caching"
    ) as server:
        server.wait_until_healthy()
        for _, label in rounds(arguments.rounds, works):
            result.add(label, "tok/s", OURS, _served_rate(server, arguments.model, works[label]))
            result.add(label, "tok/s", "offline", offline.rate(works[label]))
    return result
