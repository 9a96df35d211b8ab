"""Sees that all of a conversation reaches the model through its template, or else refuses it."""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.renderers import hf
from vllm.utils.mistral import is_mistral_tokenizer

from hw_plugin.config import releases
from hw_plugin.config.vllm_types import OnlineRenderer
from hw_plugin.features.tool_use import sample
from hw_plugin.features.tool_use.sample import Message
from hw_plugin.features.tool_use.template import ChatTemplate, resolve

logger = init_logger("vllm.hw_plugin")

_CLIENTS_TOOLS = {"function", "custom", "namespace", "tool_search"}
# The hijack `system_messages` finds a place for the first two.
_USUAL_ROLES, _MOST_ROLES = {"system", "developer", "user", "assistant"}, 64
_NO_PLACE = (
    "This model's chat template has no place for {}, so the model would never see them. Serve a "
    "model that was trained for them, or pass --chat-template."
)


_drops_role = functools.lru_cache(_MOST_ROLES)(ChatTemplate.drops_role)


def _check_roles(template: ChatTemplate, conversation: list[Message]) -> None:
    roles = {message["role"] for message in conversation} - _USUAL_ROLES
    if len(roles) > _MOST_ROLES:
        raise VLLMValidationError(f"Messages may have {_MOST_ROLES} roles.", parameter="messages")
    for role in roles:
        if _drops_role(template, role):
            what = f"messages with the role {role[:100]!r}"
            raise VLLMValidationError(_NO_PLACE.format(what), parameter="messages")


def _with_calls_as_text(message: Message, template: ChatTemplate) -> Message:
    assert template.write_calls
    functions = (call["function"] for call in message["tool_calls"])
    calls = template.write_calls([(each["name"], each["arguments"]) for each in functions])
    content: Any = message.get("content") or ""
    part: Any = [{"type": "text", "text": calls}] if isinstance(content, list) else calls
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": content + part}


def conversation_for(
    template: ChatTemplate, tools: object, documents: object, conversation: list[Message]
) -> list[Message]:
    """Returns the conversation in a form of which the template loses nothing."""
    if template.model.runner_type == "generate":  # A reranker's template may go by position.
        _check_roles(template, conversation)
    conversation = template.readable(conversation)
    has_calls = any(message.get("tool_calls") for message in conversation)
    if documents and "documents" not in template.variables:
        raise VLLMValidationError(_NO_PLACE.format("documents"), parameter="documents")
    if tools and template.drops_tools:
        raise VLLMValidationError(_NO_PLACE.format("tools"), parameter="tools")
    if not (has_calls and template.drops_calls):
        return conversation
    if not template.write_calls:
        raise VLLMValidationError(_NO_PLACE.format("tool calls"), parameter="messages")
    return [_with_calls_as_text(x, template) if x.get("tool_calls") else x for x in conversation]


def check_parser(online: OnlineRenderer, request: Any) -> None:
    """Refuses a request with tools if there is no parser, as a call would come back as text."""
    kinds = {tool.type for tool in request.tools or ()}
    if kinds - _CLIENTS_TOOLS and not online.use_harmony:
        logger.warning_once("The model is not shown tools that a provider runs, as web_search.")
    is_read = online.use_harmony or (online.parser and online.parser.tool_parser_cls)
    renderer = online.renderer
    is_mistral = is_mistral_tokenizer(renderer.tokenizer)
    if not kinds or request.tool_choice == "none" or is_read or is_mistral:
        return
    if isinstance(renderer, hf.HfRenderer):
        given = releases.given_chat_template(online)
        template = resolve(online.model_config, renderer.get_tokenizer(), given, [sample.TOOL])
        conversation_for(template, [sample.TOOL], None, [])
    raise VLLMValidationError(
        "This server has no parser for its model's tool calls. Start it with "
        "--enable-auto-tool-choice and --tool-call-parser.",
        parameter="tools",
    )
