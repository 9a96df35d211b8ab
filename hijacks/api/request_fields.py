from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi import Request
    from pydantic import BaseModel

hijack = Hijack(
    "request_fields",
    summary="Honours other servers' names for a grammar, a limit and the switch for reasoning, and "
    "refuses any other unknown field that could change the answer.",
    reason="vLLM ignores any unknown field, so llama-server's `grammar` gets free text.",
    retire_when="vLLM refuses what it does not act on.",
)
_ROUTES, _SIGNATURE = "vllm.entrypoints.openai", "async (self, request, raw_request=...)"


@hijack.around(
    f"{_ROUTES}.chat_completion.batch_serving:OpenAIServingChatBatch.create_batch_chat_completion",
    signature=_SIGNATURE,
)
@hijack.around(
    f"{_ROUTES}.chat_completion.serving:OpenAIServingChat.create_chat_completion",
    signature=_SIGNATURE,
)
@hijack.around(
    f"{_ROUTES}.completion.serving:OpenAIServingCompletion.create_completion", signature=_SIGNATURE
)
async def complete(proceed: Proceed, *, request: BaseModel) -> object:
    from hw_plugin.features.chat import fields

    fields.settle(request)
    return await proceed()


@hijack.around(
    f"{_ROUTES}.responses.serving:OpenAIServingResponses.create_responses", signature=_SIGNATURE
)
async def respond(proceed: Proceed, *, request: BaseModel) -> object:
    from hw_plugin.features.chat import fields

    fields.settle_response(request)
    return await proceed()


@hijack.around(
    "vllm.entrypoints.anthropic.serving:AnthropicServingMessages.create_messages",
    signature=_SIGNATURE,
)
async def answer(proceed: Proceed, *, request: Any, raw_request: Request | None) -> object:
    from hw_plugin.features.chat import fields

    fields.check_messages(request, await raw_request.json() if raw_request else {})
    return await proceed()
