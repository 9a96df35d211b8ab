from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi import FastAPI

hijack = Hijack(
    "model_route",
    summary="Answers `GET /v1/models/NAME`, which the clients' `models.retrieve` calls.",
    reason="vLLM can only list all of its models.",
    retire_when="vLLM has that route.",
    dispensable=True,
)


@hijack.around("vllm.entrypoints.openai.models.api_router:attach_router", signature="(app)")
def add_route(proceed: Proceed, *, app: FastAPI) -> None:
    from hw_plugin.features import index

    proceed()
    index.add_model(app)
