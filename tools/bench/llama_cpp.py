"""Times workloads on llama.cpp, through its llama-batched-bench."""

import json
import shutil
import subprocess
from pathlib import Path

from hw_plugin import Refusal
from hw_plugin.host import Host

from .workloads import Workload


class LlamaCpp:
    def __init__(self, binary: Path | None, gguf: Path | None) -> None:
        if not (binary and gguf):
            raise Refusal("--llama-cpp and --gguf go together.")
        found = shutil.which(binary.absolute()) or shutil.which(binary)
        if not found:
            raise Refusal(f"--llama-cpp: {binary} is not a program. Give llama-batched-bench.")
        if not gguf.is_file():
            raise Refusal(f"--gguf: there is no file {gguf}.")
        threads = str(Host().threads())
        self._command = [found, "-m", str(gguf), "-t", threads, "-tb", threads, "-fa", "on"]

    def rate(self, work: Workload) -> float:
        """Tokens a second."""
        # It runs every combination, and the first is cold. So a small one goes first.
        if work.requests > 1:
            prompts, requests = f"{work.prompt}", f"1,{work.requests}"
        else:
            prompts, requests = f"{min(work.prompt, 512)},{work.prompt}", "1"
        context = work.requests * (work.prompt + work.decode + 64)
        options = {"-c": context, "-npp": prompts, "-ntg": work.decode or 1, "-npl": requests}
        command = [*self._command, *(str(word) for pair in options.items() for word in pair)]
        done = subprocess.run(
            [*command, "--output-format", "jsonl"], capture_output=True, text=True, errors="replace"
        )
        rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or len(rows) != 2:
            raise Refusal(f"{command[0]} gave no result. Its last words:\n{done.stderr[-800:]}")
        return rows[-1]["speed_tg" if work.decode else "speed_pp"]
