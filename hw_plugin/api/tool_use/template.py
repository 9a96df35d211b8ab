"""Learns what a chat template does with tools, calls and reasoning, by rendering it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jinja2
from vllm.renderers import hf
from vllm.renderers.chat_utils import parse_chat_messages

from hw_plugin.api.tool_use import call_formats, sample
from hw_plugin.api.tool_use.sample import Message, Reply

if TYPE_CHECKING:
    from vllm.config import ModelConfig

Options = dict[str, Any]
# A template that drops past reasoning still names the tags that it cuts at.
_THINK_TAGS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


class ChatTemplate:
    def __init__(self, model: ModelConfig, tokenizer: Any, source: str) -> None:
        self.model, self.tokenizer, self.source = model, tokenizer, source
        self._format = hf._detect_content_format(source, default="string")
        self.variables: set[str] = set()
        with suppress(jinja2.TemplateSyntaxError):  # The model can still complete plain prompts.
            self.variables |= hf._resolve_chat_template_kwargs(source)

    def _render(self, messages: list[Any], options: Options, is_prompt: bool) -> str:
        """Empty if the template rejects the conversation."""
        conversation, *_ = parse_chat_messages(messages, self.model, self._format)
        options = options | {"chat_template": self.source, "add_generation_prompt": is_prompt}
        try:
            return self.tokenizer.apply_chat_template(conversation, tokenize=False, **options)
        except Exception:  # A template is a program, and can raise anything.
            return ""

    def _options(self, options: Options) -> Options:
        return options | {"tools": [sample.TOOL] if self.lists_tools else None}

    def prompt(self, options: Options) -> str:
        return self._render([sample.QUESTION], self._options(options), True)

    def _with(self, message: Message, options: Options) -> str:
        return self._render([sample.QUESTION, message], self._options(options), False)

    @cached_property
    def _with_tools(self) -> str:
        return self._render([sample.QUESTION], {"tools": [sample.TOOL]}, True)

    @property
    def lists_tools(self) -> bool:
        return sample.TOOL_NAME in self._with_tools

    @property
    def drops_tools(self) -> bool:
        """One that rejects the sample drops nothing: it will give a request its own error."""
        return bool(self._with_tools) and not self.lists_tools

    @cached_property
    def drops_calls(self) -> bool:
        text = self._with(sample.CALL.as_message(), {})
        return bool(text) and str(sample.ARGUMENTS["city"]) not in text

    @cached_property
    def write_calls(self) -> call_formats.Writer | None:
        """Where the template leaves that to its caller."""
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
        # Mistral's history has each call's id, which the server gave and the model did not write.
        return re.sub(r"\[CALL_ID\]\w+", "", whole[len(shared) :])

    @cached_property
    def _think_tags(self) -> tuple[str, str] | None:
        return next((tags for tags in _THINK_TAGS if any(t in self.source for t in tags)), None)

    def opens_reasoning(self, options: Options) -> bool:
        return bool(
            self._think_tags and self.prompt(options).rstrip().endswith(self._think_tags[0])
        )

    def output_for(self, reply: Reply, options: Options) -> str | None:
        """What the model would generate, with the end of its turn. None if it cannot be told."""
        text = self._after_prompt(reply, options)
        if not self._think_tags:
            return text if text and reply.reasoning in text else None
        opening, closing = self._think_tags
        if reply.reasoning and reply.reasoning in text:
            return text
        # History may have an empty block of reasoning, whatever the prompt left to the model.
        text = text.rpartition(closing)[2].lstrip()
        if text and reply.reasoning:
            start = "" if self.opens_reasoning(options) else opening
            return f"{start}{reply.reasoning}{closing}{text}"
        return text or None

    @cached_property
    def stop_tokens(self) -> set[int]:
        rest = self._with(sample.ANSWER.as_message(), {}).partition(sample.ANSWER.content)[2]
        ending = self.tokenizer.encode(rest.lstrip(), add_special_tokens=False)[:1]
        configured = self.model.try_get_generation_config().get("eos_token_id") or []
        configured = configured if isinstance(configured, list) else [configured]
        return {*ending, *configured, self.tokenizer.eos_token_id}
