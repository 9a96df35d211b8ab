"""The proxy's own behaviour, between plain HTTP servers that record what reaches them."""

import contextlib
import gzip
import http.client
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import requests
from vllm.utils.network_utils import get_open_port

from hw_plugin_tools import cli
from hw_plugin_tools.proxy import media
from tests.engine.http import ALLOW_LISTED, LISTED, assert_refuses_web_pages, eventually
from tests.engine.servers import proxy

CHAT = "/v1/chat/completions"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status=200, body=b"{}", headers=()):
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def start_stream(self):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.chunk(b"first")

    def wait_for_hang_up(self):
        self.rfile.read(1)
        self.server.hung_up = True

    def do_GET(self):
        self.server.on_health(self)

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append(self)
        self.server.on_post(self)


@contextlib.contextmanager
def recorder():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen, server.hung_up = (
            f"http://127.0.0.1:{server.server_port}",
            [],
            False,
        )
        server.on_post = server.on_health = Handler.reply
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def chain():
    with recorder() as one, recorder() as two, recorder() as backend:
        # As people paste them.
        encoders = [f" {one.url.upper()}/ ", f"{two.url}/v1"]
        with proxy(encoders, [backend.url], "--max-body-mib", "1") as front:
            front.wait_until_healthy()
            yield front, (one, two), backend


def with_images(*names, **more):
    parts = [{"type": "image_url", "image_url": {"url": f"data:{name}"}} for name in names]
    return {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "?"}, *parts]}]
    } | more


def test_a_request_and_its_reply_pass_unchanged(chain):
    front, encoders, backend = chain
    packed = gzip.compress(b"no")
    sent = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("X-data-parallel-rank", "1")]
    sent += [("Content-Encoding", "gzip"), ("Location", "/elsewhere")]
    backend.on_post = lambda handler: handler.reply(307, packed, sent)
    body = json.dumps(with_images("a", unknown=1.50), indent=3).encode()
    headers = {"Authorization": "Bearer k", "X-data-parallel-rank": "1", "Accept-Encoding": "br"}
    for _ in range(2):  # The second would carry a cookie if the proxy kept any.
        connection = http.client.HTTPConnection(front.url.removeprefix("http://"))
        connection.request("POST", CHAT + "?a=%2F+b&a", body, headers)
        reply = connection.getresponse()
        assert (reply.status, reply.read()) == (307, packed)
        assert set(sent) <= set(reply.getheaders())
        got = backend.seen[-1]
        assert (got.path, got.body) == (CHAT + "?a=%2F+b&a", body)
        assert {*got.headers} == {*headers, "Host", "Content-Length", "Connection"}
        assert headers.items() <= dict(got.headers).items()
    asked = [request.headers for encoder in encoders for request in encoder.seen]
    assert [(h["Authorization"], h["X-data-parallel-rank"]) for h in asked] == [
        ("Bearer k", None)
    ] * 2


def test_items_go_out_together_and_each_to_its_own_encoder(chain):
    front, encoders, backend = chain
    names, together = [str(n) for n in range(24)], threading.Barrier(24, timeout=20)
    for encoder in encoders:
        encoder.on_post = lambda handler: (together.wait(), handler.reply())
    options = {"mm_processor_kwargs": {"size": 1}}
    for order in (names, names[::-1] * 2):
        assert requests.post(front.url + CHAT, json=with_images(*order, **options)).ok
    assert not together.broken
    one, two = ({request.body for request in encoder.seen} for encoder in encoders)
    assert (len(one | two), one & two) == (24, set())
    assert one and two
    assert all(options.items() <= json.loads(body).items() for body in one | two)
    assert len(backend.seen) == 2


def test_a_stream_arrives_as_it_is_made_and_leaving_cancels_it(chain):
    front, _, backend = chain
    backend.on_post = lambda handler: (handler.start_stream(), handler.wait_for_hang_up())
    with requests.post(front.url + CHAT, json={}, stream=True, timeout=20) as reply:
        assert next(reply.iter_content(None)) == b"first"
    eventually(lambda: backend.hung_up, 20)


def test_a_broken_stream_does_not_look_whole(chain):
    front, _, backend = chain
    backend.on_post = Handler.start_stream  # It then closes, with no last chunk.
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        requests.post(front.url + CHAT, json={}, timeout=20)


def test_leaving_cancels_the_encoding(chain):
    front, encoders, backend = chain
    for encoder in encoders:
        encoder.on_post = Handler.wait_for_hang_up
    with pytest.raises(requests.Timeout):
        requests.post(front.url + CHAT, json=with_images("a"), timeout=1)
    eventually(lambda: any(encoder.hung_up for encoder in encoders), 20)
    assert not backend.seen


@pytest.mark.parametrize(("status", "tried"), [(500, 2), (400, 1)])
def test_an_encoders_error_does_not_reach_the_client(chain, status, tried):
    front, encoders, _ = chain
    for encoder in encoders:
        encoder.on_post = lambda handler: handler.reply(status)
    assert requests.post(front.url + CHAT, json=with_images("a")).ok
    assert sum(len(encoder.seen) for encoder in encoders) == tried


def test_dead_and_hung_servers_are_passed_over():
    dead = f"http://127.0.0.1:{get_open_port()}"
    with (
        recorder() as hung,
        recorder() as backend,
        proxy([dead, hung.url], [dead, backend.url]) as front,
    ):
        front.wait_until_healthy()
        health = requests.get(f"{front.url}/health").json()
        assert health["backends"] == {dead: False, backend.url: True}
        hung.on_post = hung.on_health = Handler.wait_for_hang_up
        for _ in range(2):
            assert requests.post(front.url + CHAT, json=with_images("a"), timeout=60).ok
        assert (len(hung.seen), len(backend.seen)) == (1, 2)
        backend.shutdown()
        backend.server_close()
        assert requests.post(front.url + CHAT, json={}).status_code == 502
        assert requests.get(f"{front.url}/health").status_code == 503


def test_it_binds_to_loopback_and_limits_the_body(chain):
    front, _, backend = chain
    sockets = front.process.net_connections()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert requests.post(front.url + CHAT, data=bytes(1 << 20)).ok
    for body in (bytes((1 << 20) + 1), iter([bytes(1 << 20), b"x"])):
        reply = requests.post(front.url + CHAT, data=body)
        assert (reply.status_code, "1 MiB" in reply.json()["error"]["message"]) == (413, True)
    assert len(backend.seen) == 1


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff", b"[]", b"3", b"[" * 100_000, b'{"messages": [3, {"content": [4, "x"]}]}'],
    ids=range(6),
)
def test_a_body_that_is_not_understood_has_no_items(body):
    assert media.encoder_requests(body) == []


def test_items_of_every_kind_are_found_up_to_a_limit():
    parts = [
        {"type": "input_image", "image_url": "a"},
        {"video_url": "b"},
        {"input_audio": {"data": "c"}},
    ]
    found = media.encoder_requests(json.dumps({"input": [{"content": parts}]}).encode())
    parts[0]["detail"] = "auto"  # Or the encoder's chat route refuses it.
    assert [json.loads(item)["messages"][0]["content"] for item in found] == [[p] for p in parts]
    assert len(media.encoder_requests(json.dumps(with_images(*range(99))).encode())) == 64


def test_options_are_copied_a_bounded_number_of_times():
    def sent(size):
        body = with_images(*range(3000), mm_processor_kwargs={"a": "b" * size})
        return sum(map(len, media.encoder_requests(json.dumps(body).encode())))

    assert 64_000 < sent(1000) < 100_000
    assert sent(330_000) == 0


def test_a_body_of_too_many_values_is_refused_unparsed():
    with recorder() as encoder, recorder() as backend, proxy([encoder.url], [backend.url]) as front:
        front.wait_until_healthy()
        reply = requests.post(front.url + CHAT, b"[" + b"[]," * 20_000_000 + b"[]]")
        assert (reply.status_code, backend.seen) == (413, [])
        assert "commas and brackets" in reply.text


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "ftp://a", "http://", "http://a:port"])
def test_a_bad_url_is_named(url, capsys):
    with pytest.raises(SystemExit):
        cli.main(["proxy", "--encoder", url, "--backend", "http://127.0.0.1:1"])
    assert f"{url!r} is not a URL" in capsys.readouterr().err


def test_with_a_key_only_the_probes_are_open():
    with (
        recorder() as encoder,
        recorder() as backend,
        proxy([encoder.url], [backend.url], "--api-key", "one", "two") as front,
    ):
        front.wait_until_healthy()
        for path in (CHAT, "/tokenize", "/health/x", "/health", "/ping"):
            for headers in ({}, {"Authorization": "Bearer on\xe9"}):
                reply = requests.post(front.url + path, json=with_images("a"), headers=headers)
                assert reply.status_code == (200 if path in ("/health", "/ping") else 401)
                assert backend.url not in reply.text
        assert encoder.seen == backend.seen == []
        key = {"Authorization": "bearer two"}
        assert requests.post(front.url + CHAT, json=with_images("a"), headers=key).ok
        assert requests.get(f"{front.url}/health", headers=key).json()["backends"][backend.url]
        assert requests.post(
            front.url + CHAT, json=with_images("a"), headers={"x-api-key": "one"}
        ).ok
        assert encoder.seen[-1].headers["x-api-key"] == "one"


@pytest.fixture(scope="module")
def plain():
    with recorder() as backend, proxy([backend.url], [backend.url], *ALLOW_LISTED) as front:
        front.wait_until_healthy()
        yield front, backend


def test_with_no_key_only_listed_web_pages_may_call_it(plain):
    front, backend = plain
    assert_refuses_web_pages(front.url)
    assert (
        backend.url not in requests.get(f"{front.url}/health", headers={"Host": "a.example"}).text
    )
    assert requests.post(front.url + CHAT, json={}, headers={"Origin": LISTED}).ok
    assert "Origin" not in backend.seen[-1].headers  # The backend would refuse it in its turn.


def test_a_client_that_stops_reading_holds_no_backend_and_loses_nothing(plain, monkeypatch):
    front, backend = plain
    answer, is_sent = random.Random(0).randbytes(64 << 20), threading.Event()
    monkeypatch.setattr(backend, "on_post", lambda x: (x.reply(body=answer), is_sent.set()))
    with requests.post(front.url + CHAT, json={}, stream=True, timeout=60) as reply:
        assert is_sent.wait(60)
        assert reply.content == answer


def test_large_bodies_wait_unread_and_small_ones_pass(plain, monkeypatch):
    front, backend = plain
    body, go, held = bytes(60 << 20), threading.Event(), []

    def hold(handler):
        if len(vars(handler).pop("body")) > 2:
            held.append(handler)
            go.wait(120)
        handler.reply()

    def upload(_):
        kind = {"Content-Type": "multipart/form-data"}
        return requests.post(front.url + CHAT, body, headers=kind, timeout=120).ok

    monkeypatch.setattr(backend, "on_post", hold)
    before = front.process.memory_info().rss
    with ThreadPoolExecutor(16) as clients:
        uploads = clients.map(upload, range(16))
        eventually(lambda: held)
        assert all(requests.post(front.url + CHAT, json={}, timeout=60).ok for _ in range(200))
        go.set()
        assert all(uploads)
    status = Path(f"/proc/{front.process.pid}/status").read_text()
    assert (int(status.partition("VmHWM:")[2].split()[0]) << 10) - before < 600 << 20
