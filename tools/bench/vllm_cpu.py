"""Measures vLLM's own CPU build, which lives in an environment of its own."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.util import find_library
from dataclasses import astuple
from pathlib import Path

from hw_plugin import Refusal
from hw_plugin.host import Host, layout

from . import timing
from .offline import measured
from .workloads import WARM_UP, Peer, Workload


@contextmanager
def running(python: Path, **engine_options: object) -> Iterator[Peer]:
    """`python` is that environment's. It gets the cores that our threads have."""
    if not (found := shutil.which(python.absolute())):
        raise Refusal(f"--vllm-cpu: {python} is not a program. Give its environment's python.")
    cores = ",".join(str(min(thread)) for thread in layout.plan(Host()).threads)
    environment = os.environ | {"HW_PLUGIN": "off", "VLLM_CPU_OMP_THREADS_BIND": cores}
    # It warns that it is slower without these two.
    libraries = *Path(found).parents[1].glob("lib/libiomp5.so"), find_library("tcmalloc_minimal")
    environment["LD_PRELOAD"] = ":".join(map(str, filter(None, libraries)))
    environment.setdefault("VLLM_CPU_KVCACHE_SPACE", "4")  # It would take nearly all the memory.
    command = [found, "-P", timing.__file__, json.dumps(engine_options)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command,
            env=environment,
            text=True,
            bufsize=1,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process,
    ):

        def rate(work: Workload) -> float:
            assert process.stdin and process.stdout
            print(json.dumps(astuple(work)[1:]), file=process.stdin)
            for line in process.stdout:
                if line.startswith(timing.ANSWER):
                    return measured(json.loads(line.removeprefix(timing.ANSWER)), work)
            log.seek(0)
            raise Refusal(f"vllm-cpu gave no result. Its last words:\n{log.read()[-800:]}")

        rate(WARM_UP)
        yield rate
