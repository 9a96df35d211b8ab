"""Who can reach a server: the address that it listens on, and the routes that need its key."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import Scope

from hw_plugin.config.features import refuse, uses_hijack

if TYPE_CHECKING:
    from argparse import Namespace

# A load balancer's probes carry no key.
OPEN_PATHS = ("/health", "/ping")


def is_preflight(method: str | None, headers: Mapping[str, str]) -> bool:
    """A browser sends no key with this, and it is answered before it reaches a route."""
    return (
        method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers
    )


def may_pass(scope: Scope, has_key: Callable[[Headers], bool]) -> bool:
    if scope["type"] == "lifespan" or get_route_path(scope) in OPEN_PATHS:
        return True
    headers = Headers(scope=scope)
    return is_preflight(scope.get("method"), headers) or has_key(headers)


def choose_host(args: Namespace) -> None:
    from vllm import envs

    has_key = any(args.api_key or [envs.VLLM_API_KEY])
    if has_key:
        refuse([uses_hijack("--api-key", "guarded_routes")])
    is_guarded = has_key and not getattr(args, "grpc", False)  # gRPC checks no key.
    if args.host is None and not (is_guarded or args.uds or getattr(args, "headless", False)):
        args.host = "127.0.0.1"
        logging.getLogger("vllm.hw_plugin").info(
            "Only this machine can reach the server. To open it to others, pass --api-key KEY, "
            "or --host 0.0.0.0 for no key."
        )
