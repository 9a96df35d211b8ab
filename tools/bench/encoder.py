"""What an encoder instance costs, and what it spares a text request while images arrive."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from vllm.utils.network_utils import get_open_port

from hw_plugin.host import Host, placement

from .pictures import beside_a_stream
from .report import OURS, Result, rounds
from .server import Server, launch, running

_ENV = {"VLLM_CPU_KVCACHE_SPACE": "1"}
_ALONE = "one instance"


@contextmanager
def proxy(encoders: list[str], backends: list[str], *options: str) -> Iterator[Server]:
    port = str(get_open_port())
    command = [sys.executable, "-m", "hw_plugin_tools.cli", "proxy", "--port", port, *options]
    command += ["--encoder", *encoders, "--backend", *backends]
    with running(command, f"http://127.0.0.1:{port}") as server:
        yield server


def _megabytes(server: Server) -> float:
    """Without the libraries' code, which every server on the host shares."""
    return sum(p.memory_full_info().uss for p in server.processes()) / 1e6


def measure(arguments: argparse.Namespace) -> Result:
    result, dtype = Result(), ("--dtype", arguments.dtype)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def half(index: int, role: str) -> Server:
            config = {"ec_connector": "HwStoreConnector", "ec_role": role}
            option = json.dumps(config | {"ec_connector_extra_config": {"path": folder}})
            cpus = [cpu for core in placement.share(Host().numa_nodes(), index, 2) for cpu in core]
            prefix = ["taskset", "--cpu-list", ",".join(map(str, cpus))]
            options = *dtype, "--ec-transfer-config", option
            return stack.enter_context(launch(arguments.model, *options, env=_ENV, prefix=prefix))

        alone = stack.enter_context(launch(arguments.model, *dtype, env=_ENV))
        encoder, language = half(0, "ec_producer"), half(1, "ec_consumer")
        split = stack.enter_context(proxy([encoder.url], [language.url]))
        for server in (alone, encoder, language, split):
            server.wait_until_healthy()
        for _, label in rounds(arguments.rounds, ["worst gap between tokens, split"]):
            for name, front, held in ((OURS, split, encoder), (_ALONE, alone, alone)):
                result.add(label, "s", name, beside_a_stream(front.url)[0])
                result.add("private memory, encoder", "MB", name, _megabytes(held))
    return result
