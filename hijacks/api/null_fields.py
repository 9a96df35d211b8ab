from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi import FastAPI

hijack = Hijack(
    "null_fields",
    summary="Gives a null field of an embedding, reranking or classifying request its default.",
    reason="LiteLLM sends `encoding_format: null`, which OpenAI accepts and vLLM refuses.",
    retire_when="vLLM accepts null for each optional field.",
    dispensable=True,
)


@hijack.around(
    "vllm.entrypoints.pooling.factories:register_pooling_api_routers",
    signature="(app, supported_tasks, model_config=...)",
)
def register_routers(proceed: Proceed, *, app: FastAPI) -> None:
    from fastapi import APIRouter, Depends

    from hw_plugin.features.embeddings import null_fields

    proceed(app=(router := APIRouter(dependencies=[Depends(null_fields.drop)])))
    app.include_router(router)
