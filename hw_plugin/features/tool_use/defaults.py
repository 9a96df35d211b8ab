"""Fills in the flags for tools and reasoning that a server was not given."""

from argparse import Namespace
from difflib import get_close_matches
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.common.cli_args import resolve_default_chat_template_kwargs
from vllm.reasoning import ReasoningParserManager
from vllm.renderers import hf
from vllm.renderers.chat_utils import load_chat_template
from vllm.tokenizers.registry import cached_tokenizer_from_config, tokenizer_args_from_config
from vllm.tool_parsers import ToolParserManager

from hw_plugin import Refusal
from hw_plugin.config.features import PARSERS
from hw_plugin.features.tool_use import choice, sample
from hw_plugin.features.tool_use.choice import Parsers
from hw_plugin.features.tool_use.template import ChatTemplate

_CHOSE = "hw_plugin_chose_reasoning_parser"


def _built_in(model: ModelConfig) -> Parsers | None:
    """Returns the parsers of a model whose prompt vLLM writes without a template, or None."""
    if model.hf_config.model_type == "gpt_oss":
        return Parsers("openai", "openai_gptoss")
    mode = tokenizer_args_from_config(model)[0]
    if mode == "hf" or mode not in ToolParserManager.list_registered():
        return None
    # Mistral's tokenizers do not say whether the model reasons.
    reasons = mode != "mistral" and mode in ReasoningParserManager.list_registered()
    return Parsers(mode, mode if reasons else "")


def _chosen(
    flags: Namespace, model: ModelConfig, tools: str | None, reasoning: str | None
) -> tuple[Parsers, str]:
    """Returns the chosen parsers, and the reason to give if there is no tool parser."""
    unknown = "no parser of vLLM's reads the calls of its chat template"
    if (tools is not None and reasoning is not None) or model.skip_tokenizer_init:
        return Parsers(), "there is no tokenizer"
    if built_in := _built_in(model):
        return built_in, unknown
    tokenizer: Any = cached_tokenizer_from_config(model)
    given = load_chat_template(flags.chat_template)
    source = hf.resolve_chat_template(tokenizer, given, [sample.TOOL], model_config=model)
    if source is None:
        return Parsers(), "it has no chat template"
    template = ChatTemplate(model, tokenizer, source)
    options = resolve_default_chat_template_kwargs(flags, tokenizer_mode=model.tokenizer_mode)
    found = choice.choose(template, options or {}, tools, reasoning)
    return found, unknown if template.lists_tools else "its chat template has no place for them"


def chose_reasoning(config: VllmConfig) -> bool:
    return isinstance(config.additional_config, dict) and _CHOSE in config.additional_config


def _check_name(flag: str, name: str | None, registered: list[str]) -> None:
    if name and name not in registered:
        close = "".join(f" Did you mean {each}?" for each in get_close_matches(name, registered, 1))
        raise Refusal(f"vLLM has no {flag} {name}.{close} Leave the flag out to have one chosen.")


def fill_in(flags: Namespace, engine: EngineArgs, model: ModelConfig) -> None:
    """Sets the parsers in the API server's `flags`, and in `engine`, whose grammars need one."""
    if model.runner_type != "generate" or model.is_encoder_decoder:
        return
    tools = "" if flags.enable_auto_tool_choice is False else flags.tool_call_parser
    reasoning = engine.structured_outputs_config.reasoning_parser or flags.reasoning_parser
    if not flags.tool_parser_plugin:  # That may not have been imported yet.
        _check_name("--tool-call-parser", tools, ToolParserManager.list_registered())
    if model.hf_config.model_type == "gpt_oss":  # vLLM lets no flag switch its parsers off.
        tools, reasoning = tools or None, reasoning or "openai_gptoss"
    found, why_not = _chosen(flags, model, tools, reasoning)
    if tools == "":
        why_not = "--no-enable-auto-tool-choice was given"
    tools = found.tools if tools is None else tools
    flags.tool_call_parser = tools or flags.tool_call_parser
    flags.enable_auto_tool_choice = bool(tools)
    engine.reasoning_parser = found.reasoning if reasoning is None else reasoning
    flags.reasoning_parser = engine.reasoning_parser
    flags.structured_outputs_config.reasoning_parser = engine.reasoning_parser
    assert isinstance(engine.additional_config, dict)
    if reasoning is None and found.reasoning:
        engine.additional_config[_CHOSE] = True
    engine.additional_config[PARSERS] = {
        "tools": f"read by {tools}; --tool-call-parser sets it" if tools else f"none: {why_not}",
        "reasoning": f"read by {engine.reasoning_parser}; --reasoning-parser sets it"
        if engine.reasoning_parser
        else "left in the answer; --reasoning-parser sets it apart",
    }
