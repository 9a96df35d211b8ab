"""Learns what a chat template does with tools, calls and reasoning, by rendering it."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from vllm.config import ModelConfig
from vllm.renderers import hf
from vllm.renderers.chat_utils import parse_chat_messages

from hw_plugin.features.tool_use import call_formats, sample
from hw_plugin.features.tool_use.sample import Message, Reply

Options = dict[str, Any]
# What templates call their switch for reasoning.
SWITCHES = {"enable_thinking", "thinking"}
# A template that drops past reasoning still names the tags that it cuts at.
_THINK_TAGS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


class GrowingLists(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, in which a template may also add to a list and take from it."""

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        is_allowed = type(obj) is list and attr in ("append", "pop")
        return is_allowed or super().is_safe_attribute(obj, attr, value)


def _with_plain_text(message: Message) -> Message:
    parts = message.get("content")
    if not isinstance(parts, list) or any(part.get("type") != "text" for part in parts):
        return message
    return message | {"content": "\n".join(part["text"] for part in parts)}


class ChatTemplate:
    def __init__(self, model: ModelConfig, tokenizer: Any, source: str) -> None:
        self.model, self.tokenizer, self.source = model, tokenizer, source
        self._format = hf._detect_content_format(source, default="string")
        self.variables: set[str] = set()
        with suppress(jinja2.TemplateSyntaxError):  # The model can still complete plain prompts.
            self.variables |= hf._resolve_chat_template_kwargs(source)

    def _parse(self, messages: list[Any]) -> list[Any]:
        return parse_chat_messages(messages, self.model, self._format)[0]

    def _apply(self, conversation: list[Message], options: Options, is_prompt: bool) -> str:
        """Returns the rendered conversation, or "" if the template rejects it."""
        options = options | {"chat_template": self.source, "add_generation_prompt": is_prompt}
        try:
            return self.tokenizer.apply_chat_template(conversation, tokenize=False, **options)
        except Exception:  # A template is a program, and can raise anything.
            return ""

    def render(self, messages: list[Message], options: Options, is_prompt: bool = True) -> str:
        """Returns the rendered conversation, or "" if the template rejects it."""
        return self._apply(self.readable(self._parse(messages)), options, is_prompt)

    @cached_property
    def _needs_plain_text(self) -> bool:
        """Whether the template loses text parts in some role, or prints them as Python does."""

        def shows(conversation: list[Message]) -> bool:
            text = self._apply(conversation, {}, False)
            return sample.ANSWER.content in text and not re.search("type.: .text", text)

        system: Message = {"role": "system", "content": sample.ANSWER.content}
        call = sample.CALL._replace(content=sample.ANSWER.content)
        replies = ([sample.QUESTION, each.as_message()] for each in (sample.ANSWER, call))
        return self._format != "string" and any(
            not shows(parsed) and shows([*map(_with_plain_text, parsed)])
            for parsed in map(self._parse, ([system, sample.QUESTION], *replies))
        )

    def readable(self, conversation: list[Message]) -> list[Message]:
        """Returns the conversation with its text as strings, if the template needs that."""
        return [*map(_with_plain_text, conversation)] if self._needs_plain_text else conversation

    def drops_role(self, role: str) -> bool:
        """Whether the template accepts a message with this role and leaves it out."""
        message = {"role": role, "content": sample.THOUGHT, "tool_call_id": sample.call_id(0)}
        text = self.render([sample.QUESTION, sample.CALL.as_message(), message], {})
        return bool(text) and sample.THOUGHT not in text

    def _options(self, options: Options) -> Options:
        return options | {"tools": [sample.TOOL] if self.lists_tools else None}

    def prompt(self, options: Options) -> str:
        return self.render([sample.QUESTION], self._options(options))

    def _with(self, message: Message, options: Options) -> str:
        return self.render([sample.QUESTION, message], self._options(options), False)

    @cached_property
    def _with_tools(self) -> str:
        return self.render([sample.QUESTION], {"tools": [sample.TOOL]})

    @property
    def lists_tools(self) -> bool:
        return sample.TOOL_NAME in self._with_tools

    @property
    def drops_tools(self) -> bool:
        """Whether the template silently omits tools. One that raises an error does not count."""
        return bool(self._with_tools) and not self.lists_tools

    @cached_property
    def drops_calls(self) -> bool:
        text = self._with(sample.CALL.as_message(), {})
        return bool(text) and str(sample.ARGUMENTS["city"]) not in text

    @cached_property
    def write_calls(self) -> call_formats.Writer | None:
        """The function that writes tool calls as text, if the template leaves that to us."""
        if not self.drops_calls:
            return None
        return call_formats.find(self.prompt({}), self.tokenizer.get_added_vocab())

    def _after_prompt(self, reply: Reply, options: Options) -> str:
        if reply.calls and self.write_calls:
            reply = Reply(reply.reasoning, self.write_calls(reply.calls))
        prompt, whole = self.prompt(options), self._with(reply.as_message(), options)
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        # Where the two part at different tags, the tags' first letters are not the prompt's.
        shared = shared if shared == prompt else re.sub(r"[<\[][^<>\[\]\s]*\Z", "", shared)
        return whole[len(shared) :]

    @cached_property
    def _think_tags(self) -> tuple[str, str] | None:
        return next((tags for tags in _THINK_TAGS if any(t in self.source for t in tags)), None)

    def _rest_of_history(self, reply: Reply, options: Options) -> str | None:
        """Returns the text after the prompt in a rendered reply, or None if it starts otherwise."""
        prompt, whole = self.prompt(options), self._with(reply.as_message(), options)
        return whole.removeprefix(prompt) if prompt and whole.startswith(prompt) else None

    def _opens_reasoning(self, options: Options) -> bool:
        if self._think_tags:
            return self.prompt(options).rstrip().endswith(self._think_tags[0])
        return (self._rest_of_history(sample.REASONED, options) or "").startswith(sample.THOUGHT)

    def reasons(self, options: Options) -> Sequence[bool]:
        """Returns whether replies have reasoning: [True], [False], or both if it is unknown."""
        if self._opens_reasoning(options):
            return [True]
        on, off = (self.prompt(options | dict.fromkeys(SWITCHES, x)) for x in (True, False))
        if on != off:
            return [self.prompt(options) != off]
        plain, reasoned = (
            self._rest_of_history(x, options) for x in (sample.ANSWER, sample.REASONED)
        )
        return [False] if plain and not reasoned else [True, False]

    @cached_property
    def reasons_when_on(self) -> bool:
        """Whether the model is sure to reason if its switch is on."""
        return self.reasons(dict.fromkeys(SWITCHES, True)) == [True]

    def output_for(self, reply: Reply, options: Options) -> str | None:
        """Returns what the model would generate, with its end of turn, or None if unknown."""
        text = self._after_prompt(reply, options)
        if not self._think_tags:
            return text if text and reply.reasoning in text else None
        opening, closing = self._think_tags
        if reply.reasoning and reply.reasoning in text:
            return text
        # History may have an empty block of reasoning, whatever the prompt left to the model.
        text = text.rpartition(closing)[2].lstrip()
        if text and reply.reasoning:
            start = "" if self._opens_reasoning(options) else opening
            return f"{start}{reply.reasoning}{closing}{text}"
        return text or None

    @cached_property
    def _end_tokens(self) -> set[int]:
        configured = self.model.try_get_generation_config().get("eos_token_id") or []
        configured = configured if isinstance(configured, list) else [configured]
        return {*configured, self.tokenizer.eos_token_id}

    def generated(self, output: str) -> tuple[list[int], int]:
        """Returns the tokens of a reply up to the one that ends it, and how many come before that.

        A reply with none of the model's end tokens ends at its last token, if that is a marker.
        """
        tokens = self.tokenizer.encode(output.rstrip(), add_special_tokens=False)
        last = len(tokens) - (tokens[-1] in self.tokenizer.added_tokens_decoder)
        end = next((place for place, token in enumerate(tokens) if token in self._end_tokens), last)
        return tokens[: end + 1], end


@functools.lru_cache(1)
def _templates(tokenizer: Any) -> dict[str, ChatTemplate]:
    return {}


def resolve(model: ModelConfig, tokenizer: Any, given: str | None, tools: Any) -> ChatTemplate:
    """Returns a request's template. `given` is the one that it or the server has named, if any."""
    source = hf.resolve_chat_template(tokenizer, given, tools, model_config=model) or ""
    known = _templates(tokenizer)
    if len(known) > 8:  # A server may let each request bring its own.
        known.clear()
    return known.get(source) or known.setdefault(source, ChatTemplate(model, tokenizer, source))
