"""The utilities over HTTP."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

import hijacks
from hw_plugin.features.utilities import calls
from hw_plugin.startup import activation

PREFIX = "/v1/hw_plugin"
MAX_BODY = 4096


def _error(status: int, message: object) -> JSONResponse:
    return JSONResponse({"error": {"message": str(message), "code": status}}, status)


def _query_value(text: str) -> Any:
    try:
        return json.loads(text.strip().lower())
    except (ValueError, RecursionError):
        return text


async def _arguments(request: Request) -> tuple[list[Any], dict[str, Any]]:
    """Returns (args, kwargs) from the query and the body, which is a JSON object or array."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise OverflowError(f"The body is over {MAX_BODY} bytes.")
    named = {name: _query_value(text) for name, text in request.query_params.items()}
    try:
        given = json.loads(body) if body.strip() else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The body is not JSON: {error}.") from None
    if not isinstance(given, dict | list):
        raise ValueError("The body must be a JSON object or array.")
    return (given, named) if isinstance(given, list) else ([], named | given)


def _route(name: str, hijack: str) -> Callable[[Request], Awaitable[JSONResponse]]:
    async def route(request: Request) -> JSONResponse:
        method = getattr(request.app.state.engine_client.engine_core, name, None)
        if method is None:
            toggle = hijacks.declared()[hijack].toggle
            return _error(404, f"{name} is switched off. Set {toggle}=1.")
        try:
            args, kwargs = await _arguments(request)
            return JSONResponse(await method(*args, **kwargs))
        except OverflowError as error:
            return _error(413, error)
        except ValueError as error:
            return _error(400, error)
        except OSError as error:
            return _error(507, error)

    return route


async def _patches(request: Request) -> JSONResponse:
    processes = [hijacks.report("API server")]
    if hijacks.declared()["live_patches"].switched_on():
        client = request.app.state.engine_client.engine_core
        for engine in await client.call_utility_all_async("hijack_states"):
            processes += engine
    return JSONResponse(processes)


class Endpoints:
    """The vllm.endpoint_plugins entry point."""

    name = "hw_plugin"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        if not activation.decide().active:
            return
        for prefix, hijack, declared in (
            (PREFIX, "engine_utilities", calls.ENGINE),
            ("/v1", "scheduler_profile", calls.PROFILE),
        ):
            for call in declared:
                name = call.__name__
                for method in ("GET", "POST") if name.startswith("get_") else ("POST",):
                    path, route = f"{prefix}/{name}", _route(name, hijack)
                    app.add_api_route(path, route, methods=[method], summary=call.__doc__)
        app.add_api_route(f"{PREFIX}/patches", _patches, summary="Each hijack, in each process.")

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """Does nothing, since the routes keep no state."""
