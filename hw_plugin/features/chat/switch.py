"""Tells a reasoning parser whether the prompt, and not only the request, switches reasoning off."""

from typing import Any

from vllm.renderers.hf import HfRenderer

from hw_plugin.config import releases
from hw_plugin.features.chat import messages
from hw_plugin.features.tool_use import sample
from hw_plugin.features.tool_use.template import SWITCHES, Options, resolve


def _instructions_and_question(request: Any) -> list[sample.Message]:
    """Returns the system prompt and last user message, where a template looks for `/think`."""
    given = request.messages if hasattr(request, "messages") else request.input
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    given = [each for each in given if isinstance(each, dict)]
    system = [getattr(request, "instructions", None) or ""]
    system += map(messages.text_of, given[: messages.count_leading_instructions(given)])
    question = next((x for x in reversed(given) if x.get("role") == "user"), sample.QUESTION)
    turns = ("system", "\n\n".join(system).strip()), ("user", messages.text_of(question))
    return [{"role": role, "content": text} for role, text in turns if text]


def as_rendered(options: Options, serving: Any, request: Any) -> Options:
    """Returns a parser's options, with reasoning on if switching it off changes no prompt."""
    switches = {name: True for name in SWITCHES if options.get(name) is False}
    # A request's own template has not been checked yet, and may not be allowed.
    has_own = getattr(request, "chat_template", None)
    if not switches or has_own or not isinstance(renderer := serving.renderer, HfRenderer):
        return options
    given = releases.given_chat_template(serving.online_renderer)
    template = resolve(serving.model_config, renderer.get_tokenizer(), given, request.tools)
    if not template.reasons_when_on:
        return options
    conversation = _instructions_and_question(request)
    effort = {key: x for key, x in options.items() if key == "reasoning_effort"}
    off = template.render(conversation, effort | dict.fromkeys(switches, False))
    return options | switches if off and off == template.render(conversation, switches) else options
