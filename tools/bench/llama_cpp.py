"""Measures llama.cpp or its fork: their llama-batched-bench, llama-server or llama-perplexity."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests
from vllm.utils.network_utils import get_open_port

from hw_plugin import Refusal
from hw_plugin.host import Host

from .server import Server, running
from .workloads import Rates, Workload


class LlamaCpp:
    def __init__(
        self,
        binary: Path | None,
        gguf: Path | None,
        program: str = "llama-batched-bench",
        flag: str = "--llama-cpp",
    ) -> None:
        """`flag` is the option of ours that named `binary`."""
        if not (binary and gguf):
            raise Refusal(f"{flag} and --gguf go together.")
        found = shutil.which(binary.absolute()) or shutil.which(binary)
        if not found:
            raise Refusal(f"{flag}: {binary} is not a program. Give {program}.")
        if not gguf.is_file():
            raise Refusal(f"--gguf: there is no file {gguf}.")
        threads = str(Host().threads())
        self._command = [found, "-m", str(gguf), "-t", threads, "-tb", threads, "-fa", "on"]

    @contextmanager
    def serving(self, *options: str, slots: int = 1) -> Iterator[Server]:
        """Runs llama-server for `slots` concurrent requests, and yields it once it is healthy."""
        port = str(get_open_port())
        command = [*self._command, "--host", "127.0.0.1", "--port", port, "-np", str(slots)]
        command += options
        with running(command, f"http://127.0.0.1:{port}") as server:
            server.wait_until_healthy()
            yield server

    def perplexity(self, text: str, window: int) -> float:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(f"{text}\n")  # It drops a file's last line end.
            file.flush()
            options = "-c", str(window), "-b", str(window), "--no-escape", "-f", file.name
            done = subprocess.run(
                [*self._command, *options], capture_output=True, text=True, errors="replace"
            )
        if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)):
            last_words = done.stderr[-800:]
            raise Refusal(f"{self._command[0]} gave no result. Its last words:\n{last_words}")
        return float(found[1])

    def rates(self, work: Workload, *flags: str) -> Rates:
        # It runs every combination, and the first is cold. So a small one goes first.
        if work.requests > 1:
            prompts, requests = f"{work.prompt}", f"1,{work.requests}"
        else:
            prompts, requests = f"{min(work.prompt, 16 if work.decode else 512)},{work.prompt}", "1"
        context = work.requests * (work.prompt + work.decode + 64)
        options = {"-c": context, "-npp": prompts, "-ntg": work.decode or 1, "-npl": requests}
        command = [*self._command, *(str(word) for pair in options.items() for word in pair)]
        done = subprocess.run([*command, *flags], capture_output=True, text=True, errors="replace")
        # The fork prints only this table: PP, TG, B, N_KV, T_PP, S_PP, T_TG, S_TG, T and S.
        rows = re.findall(r"^\|((?: *[\d.]+ \|){10})$", done.stdout + done.stderr, re.MULTILINE)
        if done.returncode or len(rows) != 2:
            raise Refusal(f"{command[0]} gave no result. Its last words:\n{done.stderr[-800:]}")
        cells = rows[-1].split("|")
        return Rates(float(cells[5]), float(cells[7]))


def decode(
    server: Server, prompt: list[int], most: int, sampling: dict[str, Any]
) -> tuple[int, float]:
    """Returns an answer's token count, and its seconds at llama-server's reported rate."""
    body: dict[str, Any] = {"prompt": prompt, "n_predict": most} | sampling
    reply = requests.post(f"{server.url}/completion", json=body, timeout=3600)
    reply.raise_for_status()
    timings = reply.json()["timings"]
    return timings["predicted_n"], timings["predicted_n"] / timings["predicted_per_second"]
