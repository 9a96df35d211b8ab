from typing import Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import ModelConfig, OnlineRenderer

hijack = Hijack(
    "dropped_tools",
    summary="Writes past tool calls and text parts into the prompt where a template leaves them "
    "out. Refuses tools, roles and documents that the model would not see, and tools that no "
    "parser would read.",
    reason="vLLM lets a template drop all of these without a word, and `/v1/responses` returns a "
    "call as plain text.",
    retire_when="vLLM checks what a template does with tools.",
)
hijack.relies_on(*shared.TEMPLATE_HELPERS)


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
    kwargs: dict[str, object],
) -> object:
    from hw_plugin.features.tool_use import requests, template

    found = template.resolve(model_config, tokenizer, chat_template, tools)
    whole = requests.conversation_for(found, tools, kwargs.get("documents"), conversation)
    return proceed(conversation=whole)


@hijack.around(
    f"{shared.ONLINE_RENDERER}.render_responses",
    signature="async (self, request, *, previous_messages=..., previous_response_outputs=..., "
    "tool_server=..., skip_mm_cache=...)",
)
@hijack.around(
    f"{shared.ONLINE_RENDERER}.render_chat",
    signature="async (self, request, *, skip_mm_cache=..., tok_params=...)",
)
async def render(proceed: Proceed, online: OnlineRenderer, *, request: Any) -> object:
    from hw_plugin.features.tool_use.requests import check_parser

    check_parser(online, request)
    return await proceed()
