from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from starlette.responses import Response

hijack = Hijack(
    "token_labels",
    summary="Gives each token of a token classifier's result its label and its character offsets.",
    reason="vLLM returns only a row of numbers for each token.",
    retire_when="vLLM's `token_classify` task names labels and offsets.",
    dispensable=True,
)


@hijack.around(
    "vllm.entrypoints.pooling.pooling.serving:ServingPooling._build_response",
    signature="(self, ctx)",
)
def build_response(proceed: Proceed, serving: Any, *, ctx: Any) -> Response:
    from starlette.responses import JSONResponse

    from hw_plugin.features.embeddings import token_labels

    response, request = proceed(), ctx.request
    if request.task != "token_classify" or request.encoding_format not in ("float", "base64"):
        return response
    prompts = getattr(request, "input", [None])  # A chat is one prompt, with no text.
    if not (described := token_labels.describe(serving.renderer, prompts, ctx.final_res_batch)):
        return response
    reply = json.loads(response.body)
    for item, tokens in zip(reply["data"], described, strict=True):
        item["tokens"] = tokens
    return JSONResponse(reply)


@hijack.around(
    f"{shared.OFFLINE_POOLING}.encode",
    signature="(self, prompts, pooling_params=..., *, use_tqdm=..., lora_request=..., "
    "pooling_task=..., tokenization_kwargs=...)",
)
def encode(proceed: Proceed, llm: Any, *, prompts: object, pooling_task: str | None) -> object:
    outputs = proceed()
    if pooling_task == "token_classify":
        from hw_plugin.features.embeddings import token_labels

        described = token_labels.describe(llm.renderer, prompts, outputs)
        for output, tokens in zip(outputs, described, strict=False):
            output.outputs.tokens = tokens
    return outputs
