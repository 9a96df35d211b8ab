"""Fetches a client's media URL from public addresses only, unless its host is allowed by name."""

import asyncio
import functools
import socket
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

import aiohttp
from aiohttp.abc import ResolveResult
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError

_GLOBAL_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Python calls these global: the IETF's protocol assignments, and Azure's agent on each host.
_NOT_PUBLIC = ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32")
# The addresses that have passed the check, for the request that this task is about to send.
_checked: ContextVar[list[ResolveResult] | None] = ContextVar("checked", default=None)


def is_public(text: str) -> bool:
    """Tells whether an IP address is on the internet. IPv6 that wraps IPv4 counts as the latter."""
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        return address in _GLOBAL_UNICAST and address.is_global
    is_special = address.is_multicast or any(address in each for each in _NOT_PUBLIC)
    return address.is_global and not is_special


async def _public_addresses(host: str, port: int) -> list[ResolveResult]:
    try:
        found = await aiohttp.ThreadedResolver().resolve(host, port, socket.AF_UNSPEC)
    except socket.gaierror:  # It gets the same message, so a client cannot find internal names.
        found = []
    if not found or not all(is_public(each["host"]) for each in found):
        raise VLLMValidationError(
            f"Media is fetched only from public addresses, and {host[:255]!r} does not resolve to "
            "one. Send a data: URL, or start the server with that host in --allowed-media-domains."
        )
    return found


class _Resolver(aiohttp.ThreadedResolver):
    """Resolves to the addresses already checked, since a second look-up might give others."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        return _checked.get() or await super().resolve(host, port, family)


class PublicConnection(HTTPConnection):
    def __init__(self, allowed: Collection[str]) -> None:
        super().__init__()
        self._hosts = {host.strip("[]").lower() for host in allowed}
        self._session: aiohttp.ClientSession | None = None

    async def _check(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Refuses a host that is neither public nor allowed, on each request and redirect."""
        host, port = request.url.raw_host or "", request.url.port or 0
        found = None if host in self._hosts else await _public_addresses(host, port)
        _checked.set(None if request.proxy else found)
        return await send(request)

    async def get_async_client(self) -> aiohttp.ClientSession:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=_Resolver(), use_dns_cache=False),
            middlewares=[self._check],
            cookie_jar=aiohttp.DummyCookieJar(),  # All clients share this session.
            trust_env=True,
        )
        return self._session

    def get_bytes(self, url: str, *, deadline: float | None = None, **options: Any) -> bytes:
        """Fetches through aiohttp, for the same check, on a thread in case a loop is running."""

        async def fetch() -> bytes:
            own = PublicConnection(self._hosts)
            async with await own.get_async_client(), asyncio.timeout_at(deadline):
                return await own.async_get_bytes(url, **options)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, fetch()).result()


@functools.cache
def connection(*allowed: str) -> PublicConnection:
    return PublicConnection(allowed)
