from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.renderers.online_renderer import OnlineRenderer

hijack = Hijack(
    "dropped_tools",
    summary="Writes past tool calls into the prompt where a template leaves them out, and refuses "
    "tools that the model would not see or that no parser would read.",
    reason="vLLM lets a template drop tools and calls without a word, and `/v1/responses` returns "
    "a call as plain text.",
    retire_when="vLLM checks what a template does with tools.",
)
hijack.relies_on(*shared.TEMPLATE_HELPERS)
_ONLINE = "vllm.renderers.online_renderer:OnlineRenderer"


@hijack.around(
    "vllm.renderers.hf:safe_apply_chat_template",
    signature="(model_config, tokenizer, conversation, *, tools=..., chat_template=..., "
    "tokenize=..., **kwargs)",
)
def apply_template(
    proceed: Proceed,
    *,
    model_config: ModelConfig,
    tokenizer: Any,
    conversation: list[Any],
    tools: Any,
    chat_template: str | None,
) -> object:
    from hw_plugin.api.tool_use.requests import conversation_for

    whole = conversation_for(model_config, tokenizer, chat_template, tools, conversation)
    return proceed(conversation=whole)


@hijack.around(
    f"{_ONLINE}.render_responses",
    signature="async (self, request, *, previous_messages=..., previous_response_outputs=..., "
    "tool_server=..., skip_mm_cache=...)",
)
@hijack.around(
    f"{_ONLINE}.render_chat",
    signature="async (self, request, *, skip_mm_cache=..., tok_params=...)",
)
async def render(proceed: Proceed, online: OnlineRenderer, *, request: Any) -> object:
    from hw_plugin.api.tool_use.requests import check_parser

    check_parser(online, request)
    return await proceed()
