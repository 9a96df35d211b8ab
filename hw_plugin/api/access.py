"""Who may use a server: its address, its keys, and the web pages that may call it.

`vllm serve`, `hw-plugin serve` and `hw-plugin proxy` all take their rules from here.
"""

import ipaddress
import json
import os
import secrets
import socket
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hw_plugin import Refusal, logger

# A load balancer's probes carry no key, and any Host.
OPEN_PATHS = ("/health", "/ping")
KEY_HEADERS = ("authorization", "x-api-key")
# What a container calls its host. No web site can own a name under .internal.
_CONTAINERS_HOST = ("host.docker.internal", "host.containers.internal")


class Denial(NamedTuple):
    status: int
    message: str


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    """Tells whether a browser is asking for leave to send a request from another origin."""
    return (
        method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers
    )


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class Keys:
    """The API keys: those given, or else VLLM_API_KEY. With none, every request passes."""

    def __init__(self, given: Sequence[str] | None) -> None:
        keys = given or [os.environ.get("VLLM_API_KEY", "")]
        self._keys = [_encoded(key) for key in keys if key]

    def __bool__(self) -> bool:
        return bool(self._keys)

    def are_in(self, headers: Mapping[str, str]) -> bool:
        bearer, own = (headers.get(name, "") for name in KEY_HEADERS)
        scheme, _, token = bearer.partition(" ")
        sent = own, token if scheme.lower() == "bearer" else ""
        matches = [secrets.compare_digest(_encoded(x), key) for x in sent for key in self._keys]
        return not self._keys or any(matches)

    def denial(self, method: str, headers: Mapping[str, str]) -> Denial | None:
        # A browser sends no key with a preflight, which is answered before it reaches a route.
        if self.are_in(headers) or is_preflight(method, headers):
            return None
        return Denial(401, "The API key is missing or wrong.")


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(name)
    return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name.rpartition(".")[2] == "localhost"


def _listens_on_loopback(host: str | None) -> bool:
    with suppress(OSError, UnicodeError):  # Binding to such a host fails, and says why.
        found = socket.getaddrinfo(host or "0.0.0.0", None)
        return all(_is_loopback(str(address[0])) for *_, address in found)
    return False


class Origins:
    """The web pages that may call a server.

    A browser lets any page send a request to loopback, and read the reply too if the page's own
    name has been made to resolve there. Without a key, only `Origin` and `Host` tell such requests.
    """

    def __init__(self, allowed: object, host: str | None, keys: Keys) -> None:
        if not isinstance(allowed, list) or not all(isinstance(x, str) for x in allowed):
            raise Refusal("""--allowed-origins takes a JSON list, as '["https://example.com"]'.""")
        self._allowed = allowed
        self._is_enforced = not keys and "*" not in allowed and _listens_on_loopback(host)
        own = (name.lower() for name in (host or "", socket.gethostname()))
        self._hosts = {*map(_name_in, allowed), *own, *_CONTAINERS_HOST} - {""}

    def lists(self, origin: str) -> bool:
        return origin in self._allowed or "*" in self._allowed

    def denial(self, method: str, headers: Mapping[str, str]) -> Denial | None:
        if not self._is_enforced:
            return None
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _name_in(f"//{host}")
        # An address, unlike a name, cannot be made to lead here.
        if host and not (name in self._hosts or _is_loopback(name) or _address(name)):
            return _forbidden("for the host", host, f"http://{host}")
        if origin is None or self.lists(origin):
            return None
        is_local = origin.partition("://")[2] == host or _is_loopback(_name_in(origin))
        if is_local and not is_preflight(method, headers):
            return None
        return _forbidden("from the origin", origin, origin)


def _forbidden(what: str, value: str, origin: str) -> Denial:
    flag = f"--allowed-origins '{json.dumps([origin[:200]])}'"
    return Denial(
        403,
        f"This server has no API key, so it refuses a request {what} {value[:200]!a}. "
        f"To allow it, start the server with {flag}, or with --api-key.",
    )


class Guard:
    """ASGI middleware that applies one rule to every route but the open ones."""

    def __init__(self, app: ASGIApp, rule: Keys | Origins) -> None:
        self._app, self._rule = app, rule

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer, method = self._app, scope.get("method", "")
        is_open = scope["type"] == "lifespan" or get_route_path(scope) in OPEN_PATHS
        if not is_open and (denial := self._rule.denial(method, Headers(scope=scope))):
            kind = "AuthenticationError" if denial.status == 401 else "PermissionDeniedError"
            error = {"message": denial.message, "type": kind, "param": None, "code": denial.status}
            answer = JSONResponse({"error": error}, denial.status)
        await answer(scope, receive, send)


def choose_host(args: Namespace) -> None:
    has_key = bool(Keys(args.api_key))
    is_guarded = has_key and not getattr(args, "grpc", False)  # gRPC checks no key.
    if args.host is None and not (is_guarded or args.uds or getattr(args, "headless", False)):
        args.host = "127.0.0.1"
        logger.info(
            "Only this machine can reach the server. To open it to others, pass --api-key KEY, "
            "or --host 0.0.0.0 for no key."
        )
