"""Helpers for tests that talk to a server."""

import re
import time

import requests
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.parity import LIMITS, SMOL, reference_logprobs

RANK = "X-data-parallel-rank"
LISTED = "https://app.example"
ALLOW_LISTED = "--allowed-origins", f'["{LISTED}"]'


def metric(url, name, **labels):
    """The sum over the samples that have these labels."""
    families = text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=60).text)
    samples = [s for family in families for s in family.samples if s.name == name]
    assert samples, f"there is no metric {name}"
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


def alarms(server):
    """The log's warnings and errors. A slow path is the machine's, and the tests allow pickling."""
    lines = re.findall(
        r".*(?:WARNING|Warning|ERROR|Traceback|^[WE]\d{4} ).*", server.log.read_text(), re.M
    )
    return [line for line in lines if not re.search("Slow path|INSECURE_SERIAL|trial of the", line)]


def post(url, route="/v1/completions", rank=None, timeout=90, **body):
    headers = {} if rank is None else {RANK: str(rank)}
    stream = body.get("stream", False)
    return requests.post(url + route, json=body, headers=headers, stream=stream, timeout=timeout)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def assert_scores(*choices, model=SMOL, dtype=torch.bfloat16):
    """Parity, of completions asked for with logprobs and return_token_ids."""
    differences = []
    for choice in choices:
        tokens = choice["prompt_token_ids"] + choice["token_ids"]
        ours = torch.tensor([p for p in choice["logprobs"]["token_logprobs"] if p is not None])
        theirs = reference_logprobs(model, tokens[:-1], len(ours))
        differences.append((theirs[range(len(ours)), tokens[-len(ours) :]] - ours).abs())
    errors = torch.cat(differences)
    assert errors.mean() <= LIMITS[dtype][0], errors
    assert errors.max() <= LIMITS[dtype][1], errors


def assert_refuses_web_pages(url, route="/v1/completions"):
    """For a server on loopback with no key, whose --allowed-origins has only LISTED."""
    for name, value in (("Origin", "http://site.example"), ("Host", "site.example")):
        reply = requests.post(url + route, "{}", headers={name: value}, timeout=60)
        assert reply.status_code == 403
        assert """--allowed-origins '["http://site.example"]'""" in reply.json()["error"]["message"]
        assert "Access-Control-Allow-Origin" not in reply.headers
        assert requests.get(f"{url}/health", headers={name: value}, timeout=60).ok
    for origin, status in (("http://site.example", 403), (LISTED, 200)):
        asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = requests.options(url + route, headers=asked, timeout=60)
        assert reply.status_code == status
        assert reply.headers.get("Access-Control-Allow-Origin") == (LISTED if reply.ok else None)
    proxied = {"Origin": LISTED, "Host": "app.example"}
    reply = requests.get(f"{url}/v1/models", headers=proxied, timeout=60)
    assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (200, LISTED)
