from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi import FastAPI

hijack = Hijack(
    "index_route",
    summary="Answers `GET /` with the models that are served, and the routes.",
    reason="The address that the log prints gives 404 in a browser.",
    retire_when="vLLM answers there.",
    dispensable=True,
)


@hijack.around(
    "vllm.entrypoints.launchers.api_server.routers:register_api_routers",
    signature="(args, app, supported_tasks, model_config=...)",
)
def add_routes(proceed: Proceed, *, app: FastAPI, supported_tasks: tuple[str, ...]) -> None:
    from hw_plugin.features import index

    proceed()
    index.add(app, supported_tasks)
