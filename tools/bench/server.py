"""Runs `vllm serve` on loopback for as long as a block lasts."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests
from vllm.utils.network_utils import get_open_port

from hw_plugin import Refusal

VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main")
_START_SECONDS = 900
Start = Callable[..., psutil.Popen]


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Popen
    log: Path

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def idle_megabytes(self) -> float:
        """Lets the server settle, and returns the PSS of all its processes."""
        time.sleep(2)
        return sum(process.memory_full_info().pss for process in self.processes()) / 1e6

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.ConnectionError):
                if requests.get(f"{self.url}/health", timeout=60).ok:
                    return
            time.sleep(0.2)
        log = self.log.read_text()
        # The cause is an engine's error, far above the API server's own traceback.
        errors = "\n".join(line for line in log.splitlines() if " ERROR " in line)
        raise Refusal(f"{self.url} did not start. Its last words:\n{(errors or log)[-4000:]}")


@contextmanager
def running(
    command: list[str], url: str, env: Mapping[str, str] | None = None, start: Start = psutil.Popen
) -> Iterator[Server]:
    """Starts a server, yields it before it is ready, and stops it when the block ends."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = start(
            command, stdout=log, stderr=subprocess.STDOUT, env={**os.environ, **(env or {})}
        )
        server = Server(url, process, Path(log.name))
        try:
            yield server
        finally:
            if process.poll() is None:
                family = server.processes()
                process.terminate()
                for survivor in psutil.wait_procs(family, timeout=20)[1]:
                    survivor.kill()


def launch(
    model: str,
    *options: str,
    env: Mapping[str, str] | None = None,
    prefix: Sequence[str] = (),
    vllm: Sequence[str] = VLLM,
    start: Start = psutil.Popen,
) -> AbstractContextManager[Server]:
    port = str(get_open_port())
    command = [*prefix, *vllm, "serve", model, "--host", "127.0.0.1", "--port", port, *options]
    return running(command, f"http://127.0.0.1:{port}", env, start)


def precision_options(arguments: argparse.Namespace) -> list[str]:
    """The benchmark's --dtype and --quantization, as `vllm serve` takes them."""
    quantization = ["--quantization", arguments.quantization] if arguments.quantization else []
    return ["--dtype", arguments.dtype, *quantization]


@contextmanager
def serving(arguments: argparse.Namespace, *options: str) -> Iterator[Server]:
    """Serves the benchmark's model at its precision, and yields the server once it is healthy."""
    with launch(arguments.model, *options, *precision_options(arguments)) as server:
        server.wait_until_healthy()
        yield server
