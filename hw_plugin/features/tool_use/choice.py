"""Chooses the parsers that read back what a model's chat template writes."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from hw_plugin.config.features import OPTIONAL_REASONING
from hw_plugin.features.tool_use import sample
from hw_plugin.features.tool_use.reading import Reader
from hw_plugin.features.tool_use.sample import Reply
from hw_plugin.features.tool_use.template import SWITCHES, ChatTemplate, Options

# Several parsers may read one format, so the usual one comes first, after the one that follows a
# checkpoint's own response template. All of vLLM's others are tried after these.
_TOOL_PARSERS = "hf hermes qwen3_coder llama3_json mistral gemma4 granite glm47 minimax_m2 lfm2"
_REASONING_PARSERS = "hf qwen3 deepseek_r1 deepseek_v3"


class Parsers(NamedTuple):
    """vLLM's names for a tool parser and a reasoning parser. An empty name means no parser."""

    tools: str = ""
    reasoning: str = ""


class Case(NamedTuple):
    options: Options
    reply: Reply
    output: str


def cases(template: ChatTemplate, defaults: Options, replies: Sequence[Reply]) -> Iterator[Case]:
    """Yields each reply as the model would write it: by default, and with reasoning switched."""
    switches = template.variables & SWITCHES
    switched = [defaults | dict.fromkeys(switches, x) for x in (True, False) if switches]
    if not switches and "reasoning_effort" in template.variables:
        switched = [defaults | {"reasoning_effort": "high"}]
    for options in (defaults, *switched):
        for reasons in template.reasons(options):
            for reply in replies:
                reply = reply._replace(reasoning=sample.THOUGHT if reasons else "")
                if output := template.output_for(reply, options):
                    yield Case(options, reply, output)


def _reads(template: ChatTemplate, parsers: Parsers, expected: Iterable[Case]) -> bool:
    try:
        for options, reply, output in expected:
            reader = Reader(template, *parsers, options)
            before, answer, _ = output.partition(sample.ANSWER.content)
            if answer and not reply.reasoning and reader.holds_grammar_back(before):
                return False
            if not reader.whole(output) == reply == reader.streamed(output):
                return False
    except Exception:  # Most parsers are for other formats, and may fail in any way.
        return False
    return True


def _in_order(preferred: str, registered: Sequence[str]) -> list[str]:
    return [name for name in dict.fromkeys([*preferred.split(), *registered]) if name in registered]


@contextmanager
def quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(before)


def _reads_a_call(template: ChatTemplate, defaults: Options, name: str) -> bool:
    """Whether the parser reads a call, alone or beside the reasoning parser of the same name."""
    output = template.output_for(sample.CALL, defaults) or ""
    if _reads(template, Parsers(name), [Case(defaults, sample.CALL, output)]):
        return True
    if name not in ReasoningParserManager.list_registered():
        return False
    calls = [*cases(template, defaults, [sample.CALL])]
    return bool(calls) and _reads(template, Parsers(name, name), calls)


def _tool_parser(template: ChatTemplate, defaults: Options, reasoning: str | None) -> str:
    if not template.lists_tools or (template.drops_calls and not template.write_calls):
        return ""
    names = _in_order(_TOOL_PARSERS, ToolParserManager.list_registered())
    if reasoning:  # vLLM pairs the response template's parser with no other.
        names = [name for name in names if (name == "hf") == (reasoning == "hf")]
    return next((name for name in names if _reads_a_call(template, defaults, name)), "")


def _reasoning_parser(template: ChatTemplate, defaults: Options, tools: str) -> str:
    answers = [*cases(template, defaults, [sample.ANSWER])]
    calls = [*cases(template, defaults, [sample.CALL])] if tools else []
    if not any(case.reply.reasoning for case in (*answers, *calls)):
        return ""
    registered = ReasoningParserManager.list_registered()
    names = _in_order(f"{tools} {_REASONING_PARSERS}", registered)
    if len(template.reasons(defaults)) > 1:
        # The model may never reason, so it gets no parser that was made for another family.
        names = [name for name in names if name in (tools, "hf")] + [OPTIONAL_REASONING]
    # A user's tool parser may be for a format that the template does not write.
    expected = answers + calls if calls and _reads_a_call(template, defaults, tools) else answers
    return next((name for name in names if _reads(template, Parsers(tools, name), expected)), "")


@quietly()
def choose(
    template: ChatTemplate, defaults: Options, tools: str | None, reasoning: str | None
) -> Parsers:
    """Returns the parsers to use. It chooses only those that the user has left as None."""
    if tools is None:
        tools = _tool_parser(template, defaults, reasoning)
    if reasoning is None:
        reasoning = _reasoning_parser(template, defaults, tools)
    return Parsers(tools, reasoning)
