"""The rules for keys and origins, which every server shares."""

import socket

import pytest

from hw_plugin import Refusal
from hw_plugin.api.access import Keys, Origins

LISTED = ["https://app.example", "tauri://app"]


def status(headers, allowed=LISTED, host="127.0.0.1", keys=(), method="POST"):
    denial = Origins(allowed, host, Keys(keys)).denial(method, {"host": "localhost:8000"} | headers)
    return denial.status if denial else 200


@pytest.mark.parametrize(
    "headers",
    [
        *({"host": x} for x in ("127.0.0.1:8000", "[::1]:8000", "LOCALHOST.", "a.localhost", "")),
        *({"host": x} for x in ("0.0.0.0:8000", "host.docker.internal:8000", "app.example")),
        {"host": socket.gethostname()},
        *({"origin": x} for x in (*LISTED, "http://localhost:3000", "http://[::1]:3000")),
        {"host": "0.0.0.0:8000", "origin": "http://0.0.0.0:8000"},  # Its own /docs.
    ],
    ids=str,
)
def test_what_is_local_or_listed_passes(headers):
    assert status(headers) == 200


@pytest.mark.parametrize(
    "headers",
    [
        *({"host": x} for x in ("site.example", "localhost.example", "127.0.0.1.example", "[")),
        *({"origin": x} for x in ("https://site.example", "null", "", "http://[")),
        *({"origin": x} for x in ("http://localhost.example", "http://203.0.113.9")),
        *({"origin": x} for x in ("http://app.example", "https://app.example.site.example")),
        {"host": "site.example:8000", "origin": "http://site.example:8000"},  # DNS rebinding.
    ],
    ids=str,
)
def test_what_is_foreign_is_refused_only_on_loopback_with_no_key(headers):
    assert {status(headers, host=host) for host in ("127.0.0.1", "localhost", "::1")} == {403}
    assert {status(headers, host=host) for host in ("0.0.0.0", "::", "", None)} == {200}
    assert status(headers, keys=["key"]) == status(headers, allowed=["*"]) == 200


def test_a_local_page_needs_listing_for_a_preflight():
    asked = {"origin": "http://localhost:3000", "access-control-request-method": "POST"}
    assert status(asked, method="OPTIONS") == 403
    assert status(asked, [asked["origin"]], method="OPTIONS") == 200


@pytest.mark.parametrize("allowed", ["https://app.example", "*", [3], {}, None])
def test_origins_must_be_a_list(allowed):
    with pytest.raises(Refusal, match="--allowed-origins takes a JSON list"):
        Origins(allowed, "127.0.0.1", Keys([]))


@pytest.mark.parametrize(
    ("headers", "passes"),
    [
        ({"authorization": "bearer two"}, True),
        ({"x-api-key": "one"}, True),
        ({"x-api-key": "one", "authorization": "Bearer other"}, True),
        ({"x-api-key": "other", "authorization": "Bearer one"}, True),
        ({"x-api-key": "on\udce9"}, False),
        ({"x-api-key": ""}, False),
        ({"authorization": "Basic one"}, False),
        ({}, False),
    ],
    ids=ascii,
)
def test_a_key_in_either_header(headers, passes):
    assert (Keys(["one", "", "two"]).denial("POST", headers) is None) == passes
