"""What a long prompt does to a stream beside it, and what that stream costs the prompt."""

import argparse
import random
import time

import requests

from .harness import OURS, Result, turns
from .pictures import beside_a_stream
from .server import launch, precision_options

_TOKENS = 2000
_PROMPT, _GAP = f"{_TOKENS:,}-token prompt beside a stream", "that stream's worst gap"


def _send_prompt(url: str) -> tuple[float, int]:
    """Sends a random, so uncached, prompt, and returns its seconds and its token count."""
    body = {"prompt": random.choices(range(100, 20_000), k=_TOKENS), "max_tokens": 1}
    start = time.perf_counter()
    requests.post(f"{url}/v1/completions", json=body).raise_for_status()  # type: ignore[arg-type]
    return time.perf_counter() - start, _TOKENS


def measure(arguments: argparse.Namespace) -> Result:
    result, options = Result(), precision_options(arguments)
    with (
        launch(arguments.model, *options) as bounded,
        launch(arguments.model, *options, env={"HW_PLUGIN_PREFILL_SECONDS": "off"}) as unbounded,
    ):
        for server in (bounded, unbounded):
            server.wait_until_healthy()
        rows = {_PROMPT: {"alone": bounded, OURS: bounded, "no bound": unbounded}}
        for _, name, server in turns(arguments.rounds, rows):
            if name == "alone":
                seconds, _tokens = _send_prompt(server.url)
            else:
                gap, seconds = beside_a_stream(server.url, _send_prompt)
                result.add(_GAP, "s", name, gap)
            result.add(_PROMPT, "s", name, seconds)
    return result
