"""Where media may be fetched from. Every request here goes to this file's mock on loopback."""

import asyncio
import contextlib
import io
import socket

import pytest
from PIL import Image
from vllm.exceptions import VLLMValidationError
from vllm.multimodal import utils
from vllm.multimodal.media import MediaConnector

import hijacks
from hw_plugin.features.media import public_media
from tests.unit.test_proxy import recorder


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]
)
def test_public_addresses(address):
    assert public_media.is_public(address)


@pytest.mark.parametrize(
    "address",
    """
    127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200
    168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 fe80::1%lo
    fd00:ec2::254 fec0::1 ff0e::1 ::ffff:127.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1
    """.split(),  # noqa: SIM905
)
def test_other_addresses(address):
    assert not public_media.is_public(address)


@contextlib.contextmanager
def picture_site():
    """Serves a picture, or at /to/URL a redirect."""
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "png")

    def answer(handler):
        server.seen.append(handler.path)
        _, redirects, target = handler.path.partition("/to/")
        handler.reply(302 if redirects else 200, file.getvalue(), [("Location", target)])

    with recorder() as server:
        server.on_health = answer
        yield server


@pytest.fixture
def site():
    hijacks.install()
    with picture_site() as server:
        yield server


def blocking(url, *allowed):
    return MediaConnector(allowed_media_domains=[*allowed]).fetch_image(url)


def in_a_loop(url, *allowed, fetch=None):
    async def run():
        public_media.connection.cache_clear()  # Its session belongs to one loop.
        async with await public_media.connection(*allowed).get_async_client():
            connector = MediaConnector(allowed_media_domains=[*allowed])
            return await (fetch or connector.fetch_image_async)(url)

    return asyncio.run(run())


def in_a_batch(url, *allowed):
    from vllm.entrypoints.launchers import run_batch

    def download(url):
        return run_batch.download_bytes_from_url(url, allowed_media_domains=[*allowed] or None)

    return Image.open(io.BytesIO(in_a_loop(url, *allowed, fetch=download)))


each_way = pytest.mark.parametrize("fetch", [blocking, in_a_loop, in_a_batch])


@each_way
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_loopback_is_not_asked(site, fetch, host):
    with pytest.raises(VLLMValidationError, match="--allowed-media-domains"):
        fetch(f"http://{host}:{site.server_port}/")
    assert not site.seen


@each_way
def test_a_named_host_is_fetched_but_cannot_redirect_to_another(site, fetch):
    named = f"http://localhost:{site.server_port}"
    assert fetch(f"{named}/to/{named}/", "localhost").size == (3, 2)
    site.seen.clear()
    with pytest.raises(VLLMValidationError, match=r"'127\.0\.0\.1' does not resolve"):
        fetch(f"{named}/to/{site.url}/", "localhost")
    assert len(site.seen) == 1


@pytest.fixture
def lookups(monkeypatch):
    """Makes media.example a public name for the mock, and lists its look-ups."""
    asked, usual = [], socket.getaddrinfo

    def look_up(host, *args, **kwargs):
        asked.extend([host] * (host == "media.example"))
        return usual("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(public_media, "is_public", lambda address: True)
    return asked


@each_way
def test_the_address_that_was_checked_is_the_one_connected_to(site, fetch, lookups):
    assert fetch(f"http://media.example:{site.server_port}/").size == (3, 2)
    assert len(lookups) == 1


def test_a_proxy_may_be_private_but_is_not_asked_for_what_is(site, monkeypatch):
    monkeypatch.setenv("http_proxy", site.url)
    monkeypatch.setenv("no_proxy", "")
    assert blocking("http://media.example/a", "media.example").size == (3, 2)
    with pytest.raises(VLLMValidationError):
        blocking(f"{site.url}/b")
    assert site.seen == ["http://media.example/a"]


def test_a_programs_own_url_is_fetched(site):
    assert utils.fetch_image(site.url).size == (3, 2)
    served = MediaConnector(allowed_local_media_path="/", allowed_media_domains=None)
    with pytest.raises(VLLMValidationError):
        served.fetch_image(site.url)
