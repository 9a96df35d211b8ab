"""What an encoder instance costs, and what it spares a text request while images arrive."""

import argparse
import base64
import io
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import requests
from PIL import Image
from vllm.utils.network_utils import get_open_port

from hw_plugin import Refusal
from hw_plugin.host import Host, placement

from .report import OURS, Result, rounds
from .server import Server, launch, running

_ENV = {"VLLM_CPU_KVCACHE_SPACE": "1"}
_SIDE = 512
_ALONE = "one instance"


def image_part(pixels: bytes, side: int) -> dict[str, Any]:
    """An item of a chat message."""
    file = io.BytesIO()
    Image.frombytes("RGB", (side, side), pixels).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


@contextmanager
def proxy(encoders: list[str], backends: list[str], *options: str) -> Iterator[Server]:
    port = str(get_open_port())
    command = [sys.executable, "-m", "hw_plugin_tools.cli", "proxy", "--port", port, *options]
    command += ["--encoder", *encoders, "--backend", *backends]
    with running(command, f"http://127.0.0.1:{port}") as server:
        yield server


def _send_image(url: str) -> None:
    message: Any = {"role": "user", "content": [image_part(os.urandom(3 * _SIDE**2), _SIDE)]}
    reply = requests.post(
        f"{url}/v1/chat/completions", json={"messages": [message], "max_tokens": 1}
    )
    if not reply.ok:
        raise Refusal(f"This suite needs a model that takes images. The server said: {reply.text}")


def _worst_gap(url: str) -> float:
    """In seconds, between a stream's tokens, from before a new image comes until it is answered."""
    # A chat, because that runs on to the model's length.
    message = {"role": "user", "content": "Tell a story."}
    body: Any = {"messages": [message], "ignore_eos": True, "stream": True}
    worst = 0.0
    with (
        ThreadPoolExecutor(1) as pool,
        requests.post(f"{url}/v1/chat/completions", json=body, stream=True) as reply,
    ):
        tokens = reply.iter_content(None)
        next(tokens)
        image, last = pool.submit(_send_image, url), time.perf_counter()
        for _ in tokens:
            now = time.perf_counter()
            worst, last = max(worst, now - last), now
            if image.done():
                image.result()
                return worst
    raise Refusal("The text request reached the model's length before the image was answered.")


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
                result.add(label, "s", name, _worst_gap(front.url))
                result.add("private memory, encoder", "MB", name, _megabytes(held))
    return result
