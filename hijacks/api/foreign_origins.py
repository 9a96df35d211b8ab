from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from argparse import Namespace

    from fastapi import FastAPI

hijack = Hijack(
    "foreign_origins",
    summary="Makes a server on loopback with no API key refuse a foreign `Origin` or `Host`, "
    "unless `--allowed-origins` names it.",
    reason="vLLM runs what any web page sends, and a page whose name is made to resolve to "
    "loopback can read the replies too.",
    retire_when="vLLM checks both headers.",
)


@hijack.around(
    "vllm.entrypoints.serve.middleware.register:init_entrypoints_middleware",
    signature="(args, app, supported_tasks)",
    outside="shared",
)
def add_guard(proceed: Proceed, *, args: Namespace, app: FastAPI) -> None:
    from hw_plugin.api import access

    proceed()
    host = None if args.uds else args.host
    origins = access.Origins(args.allowed_origins, host, access.Keys(args.api_key))
    app.add_middleware(access.Guard, origins)  # Added last, so it runs first.
