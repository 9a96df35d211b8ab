"""Chooses the parsers that read back what a model's chat template writes."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from hw_plugin.api.tool_use import sample
from hw_plugin.api.tool_use.reading import Reader
from hw_plugin.api.tool_use.sample import Reply
from hw_plugin.api.tool_use.template import ChatTemplate, Options

# Several parsers may read one format, so the usual one comes first, after the one that follows a
# checkpoint's own response template. All of vLLM's others are tried after these.
_TOOL_PARSERS = "hf hermes qwen3_coder llama3_json mistral gemma4 granite glm47 minimax_m2 lfm2"
_REASONING_PARSERS = "hf qwen3 deepseek_r1 deepseek_v3"
# What templates call their switch for reasoning.
_SWITCHES = {"enable_thinking", "thinking"}


class Parsers(NamedTuple):
    """By vLLM's names for them. An empty name is no parser."""

    tools: str = ""
    reasoning: str = ""


class Case(NamedTuple):
    options: Options
    reply: Reply
    output: str


def _reasons(template: ChatTemplate, options: Options) -> Sequence[bool]:
    """Whether the model's replies to this prompt have reasoning: both, if there is no telling."""
    if template.opens_reasoning(options):
        return [True]
    on, off = (template.prompt(options | dict.fromkeys(_SWITCHES, x)) for x in (True, False))
    return [True, False] if on == off else [template.prompt(options) != off]


def cases(template: ChatTemplate, defaults: Options, replies: Sequence[Reply]) -> Iterator[Case]:
    """Each reply as the model would write it: by default, and with its switch either way."""
    switches = template.variables & _SWITCHES
    switched = (defaults | dict.fromkeys(switches, x) for x in (True, False) if switches)
    for options in (defaults, *switched):
        for reasons in _reasons(template, options):
            for reply in replies:
                reply = reply._replace(reasoning=sample.THOUGHT if reasons else "")
                if output := template.output_for(reply, options):
                    yield Case(options, reply, output)


def _reads(template: ChatTemplate, parsers: Parsers, expected: Iterable[Case]) -> bool:
    try:
        for options, reply, output in expected:
            reader = Reader(template, *parsers, options)
            if not reply.reasoning and reader.awaits_reasoning():
                return False
            if not reader.whole(output) == reply == reader.streamed(output):
                return False
    except Exception:  # Most parsers are for other formats, and may fail in any way.
        return False
    return True


def _in_order(preferred: str, registered: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys([*preferred.split(), *registered]) if name in registered]


@contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def _tool_parsers(template: ChatTemplate, defaults: Options) -> Iterator[str]:
    can_call = template.lists_tools and (template.write_calls or not template.drops_calls)
    if can_call and (output := template.output_for(sample.CALL, defaults)):
        for name in _in_order(_TOOL_PARSERS, ToolParserManager.list_registered()):
            if _reads(template, Parsers(name), [Case(defaults, sample.CALL, output)]):
                yield name


@_quietly()
def choose(
    template: ChatTemplate,
    defaults: Options,
    tools: str | None = None,
    reasoning: str | None = None,
) -> Parsers:
    """`tools` and `reasoning` are the user's own choices, which stand."""

    answers = [*cases(template, defaults, [sample.ANSWER])]
    both = [*cases(template, defaults, [sample.CALL]), *answers]
    reasoners = [reasoning] if reasoning else []
    if reasoning is None and any(case.reply.reasoning for case in both):
        reasoners = _in_order(_REASONING_PARSERS, ReasoningParserManager.list_registered())

    @functools.cache
    def reads_answers(name: str) -> bool:
        return _reads(template, Parsers("", name), answers)

    first = None
    for tool in _tool_parsers(template, defaults) if tools is None else filter(None, [tools]):
        first = first or tool
        for name in sorted(reasoners, key=lambda name: name != tool):
            if reads_answers(name) and _reads(template, Parsers(tool, name), both):
                return Parsers(tool, name)
        if not any(map(reads_answers, reasoners)):
            break
    if first or reasoning is not None:
        return Parsers(first or "", reasoning or "")
    has_reasoning = any(case.reply.reasoning for case in answers)
    return Parsers("", next(filter(reads_answers, reasoners if has_reasoning else ()), ""))
