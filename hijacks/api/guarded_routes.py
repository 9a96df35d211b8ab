from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send
    from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

hijack = Hijack(
    "guarded_routes",
    summary="Makes every route but `/health` and `/ping` need the API key.",
    reason="vLLM guards only a list of prefixes, which leaves out `/invocations`, `/tokenize`, "
    "`/metrics` and the development routes.",
    retire_when="vLLM guards every route unless it is listed as open.",
)
_MIDDLEWARE = "vllm.entrypoints.serve.middleware.authenticate:AuthenticationMiddleware"
hijack.relies_on(f"{_MIDDLEWARE}.verify_token")


@hijack.around(f"{_MIDDLEWARE}.__call__", signature="(self, scope, receive, send)")
def authenticate(
    proceed: Proceed, guard: AuthenticationMiddleware, *, scope: Scope, receive: Receive, send: Send
) -> object:
    from starlette.responses import JSONResponse

    from hw_plugin.api import access

    if access.may_pass(scope, guard.verify_token):
        return proceed()
    return JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
