"""Sees that a request's tools and past calls reach the model, or else refuses the request."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.renderers import hf

from hw_plugin.api.tool_use import sample
from hw_plugin.api.tool_use.sample import Message
from hw_plugin.api.tool_use.template import ChatTemplate

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.renderers.online_renderer import OnlineRenderer

logger = init_logger("vllm.hw_plugin")

_CLIENTS_TOOLS = {"function", "custom", "namespace", "tool_search"}
_NO_PLACE = (
    "This model's chat template has no place for {}, so the model would never see them. Serve a "
    "model that was trained for tools, or pass --chat-template."
)


@functools.lru_cache(1)
def _templates(tokenizer: Any) -> dict[str, ChatTemplate]:
    return {}


def _template(model: ModelConfig, tokenizer: Any, given: str | None, tools: Any) -> ChatTemplate:
    source = hf.resolve_chat_template(tokenizer, given, tools, model_config=model) or ""
    known = _templates(tokenizer)
    if len(known) > 8:  # A server may let each request bring its own.
        known.clear()
    return known.get(source) or known.setdefault(source, ChatTemplate(model, tokenizer, source))


def _with_calls_as_text(message: Message, template: ChatTemplate) -> Message:
    assert template.write_calls
    functions = (call["function"] for call in message["tool_calls"])
    calls = template.write_calls([(each["name"], each["arguments"]) for each in functions])
    content: Any = message.get("content") or ""
    part: Any = [{"type": "text", "text": calls}] if isinstance(content, list) else calls
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": content + part}


def conversation_for(
    model: ModelConfig, tokenizer: Any, given: str | None, tools: Any, conversation: list[Message]
) -> list[Message]:
    """`given` is the template that the request or the server has named, if any."""
    has_calls = any(message.get("tool_calls") for message in conversation)
    if not (tools or has_calls):
        return conversation
    template = _template(model, tokenizer, given, tools)
    if tools and template.drops_tools:
        raise VLLMValidationError(_NO_PLACE.format("tools"), parameter="tools")
    if not (has_calls and template.drops_calls):
        return conversation
    if not template.write_calls:
        raise VLLMValidationError(_NO_PLACE.format("tool calls"), parameter="messages")
    return [_with_calls_as_text(x, template) if x.get("tool_calls") else x for x in conversation]


def check_parser(online: OnlineRenderer, request: Any) -> None:
    """With no parser, a call would come back as plain text."""
    kinds = {tool.type for tool in request.tools or ()}
    if kinds - _CLIENTS_TOOLS and not online.use_harmony:
        logger.warning_once("The model is not shown tools that a provider runs, as web_search.")
    is_read = online.use_harmony or (online.parser and online.parser.tool_parser_cls)
    renderer = online.renderer
    if not kinds or request.tool_choice == "none" or is_read or renderer.is_mistral_tokenizer:
        return
    if isinstance(renderer, hf.HfRenderer):
        given = online.chat_template_config.chat_template
        conversation_for(online.model_config, renderer.get_tokenizer(), given, [sample.TOOL], [])
    raise VLLMValidationError(
        "This server has no parser for its model's tool calls. Start it with "
        "--enable-auto-tool-choice and --tool-call-parser.",
        parameter="tools",
    )
