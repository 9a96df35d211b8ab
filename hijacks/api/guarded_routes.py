from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send
    from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

hijack = Hijack(
    "guarded_routes",
    summary="Makes every route but `/health` and `/ping` need the API key, as a bearer token or "
    "in `x-api-key`.",
    reason="vLLM guards only a list of prefixes, which leaves out `/invocations`, `/tokenize`, "
    "`/metrics` and the development routes. It does not read Anthropic's header.",
    retire_when="vLLM guards every route unless it is listed as open, and reads both headers.",
)
_MIDDLEWARE = "vllm.entrypoints.serve.middleware.authenticate:AuthenticationMiddleware"


@hijack.around(f"{_MIDDLEWARE}.__init__", signature="(self, app, tokens)")
def keep_keys(
    proceed: Proceed, middleware: AuthenticationMiddleware, *, app: ASGIApp, tokens: list[str]
) -> None:
    from hw_plugin.api import access

    proceed()
    vars(middleware)["hw_guard"] = access.Guard(app, access.Keys(tokens))


@hijack.around(f"{_MIDDLEWARE}.__call__", signature="(self, scope, receive, send)", replaces=True)
def authenticate(
    proceed: Proceed,
    middleware: AuthenticationMiddleware,
    *,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> object:
    return vars(middleware)["hw_guard"](scope, receive, send)
