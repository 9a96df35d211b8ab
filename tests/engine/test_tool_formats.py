"""The parsers that a server chooses for each format, and that they read it whole and streamed."""

import dataclasses

import pytest
from vllm.exceptions import VLLMValidationError
from vllm.renderers import hf
from vllm.tokenizers.registry import cached_tokenizer_from_config

import hijacks
from hw_plugin import Refusal
from hw_plugin.features.tool_use import choice, sample
from hw_plugin.features.tool_use.reading import Reader
from hw_plugin.features.tool_use.sample import Reply
from hw_plugin.features.tool_use.template import ChatTemplate
from hw_plugin.worker import summary
from hw_plugin_tools import forecast
from tests.engine.chat_formats import FORMATS

HARD = sample.TOOL_NAME, {"city": "Ærøskøbing 東京, {a} <b> & co", "days": 12}


@pytest.fixture(autouse=True)
def _installed():
    hijacks.install()


def chosen(folder, *flags):
    config = forecast.configure(str(folder), flags)
    said = summary.parsers(config)
    tools, reasoning = (
        text.split()[2].rstrip(";") if text.startswith("read by") else "" for text in said.values()
    )
    assert config.structured_outputs_config.reasoning_parser == reasoning
    return config, (tools, reasoning)


def template_of(config):
    tokenizer = cached_tokenizer_from_config(config.model_config)
    return ChatTemplate(config.model_config, tokenizer, tokenizer.chat_template)


def assert_reads(template, parsers, replies, sizes=(1, 2, 5)):
    cases = [*choice.cases(template, {}, replies)]
    cases = [case for case in cases if parsers[1] or not case.reply.reasoning]
    assert {case.reply.calls and "call" for case in cases} == {x.calls and "call" for x in replies}
    assert any(case.reply.reasoning for case in cases) == bool(parsers[1])
    for options, reply, output in cases:
        reader = Reader(template, *parsers, options)
        assert reader.whole(output) == reply, output
        for size in sizes:
            assert reader.streamed(output, size) == reply, (size, output)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format(name, tmp_path):
    form = FORMATS[name]
    config, parsers = chosen(form.save(tmp_path))
    assert parsers == form.parsers
    replies = [Reply(content="It is 5 < 6, so dry.")]
    if parsers[0]:
        replies += [Reply(calls=(HARD,)), *[Reply(calls=(HARD, *sample.CALL.calls))] * form.several]
    if any(parsers):
        assert_reads(template_of(config), parsers, replies)


def test_a_format_that_no_parser_reads_gets_none(tmp_path):
    calls = "{% for call in message.tool_calls %}RUN {{ call.function }}{% endfor %}"
    config, parsers = chosen(dataclasses.replace(FORMATS["qwen2.5"], calls=calls).save(tmp_path))
    assert parsers == ("", "")
    assert "no parser of vLLM's reads" in summary.parsers(config)["tools"]


def test_a_response_template_comes_first(tmp_path):
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    description = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "tool_calls": calls | {"transform": {"type": "function", "function": "{content}"}},
            "content": {"close": "<|im_end|>", "content": "text"},
        },
    }
    folder = FORMATS["qwen2.5"].save(tmp_path, response_template=description)
    assert chosen(folder)[1] == ("hf", "")


def test_the_users_flags_win(tmp_path):
    folder = FORMATS["qwen3"].save(tmp_path)
    other = tmp_path / "other.jinja"
    other.write_text(FORMATS["qwen3-coder"].template())
    for flags, expected in {
        "--tool-call-parser xlam --reasoning-parser step3": ("xlam", "step3"),
        "--reasoning-parser none": ("hermes", ""),
        "--reasoning-parser deepseek_r1": ("hermes", "deepseek_r1"),
        "--tool-call-parser pythonic": ("pythonic", "qwen3"),
        "--no-enable-auto-tool-choice": ("", "qwen3"),
        f"--chat-template {other}": ("qwen3_coder", ""),
    }.items():
        assert chosen(folder, *flags.split())[1] == expected, flags


def test_a_mistyped_parser_is_refused_and_a_broken_template_gets_none(tmp_path):
    folder = dataclasses.replace(FORMATS["qwen2.5"], system="{% if %}").save(tmp_path)
    assert chosen(folder)[1] == ("", "")
    with pytest.raises(Refusal, match="Did you mean hermes"):
        chosen(folder, "--tool-call-parser", "hermse")


def test_without_the_hijack_tokens_are_lost(tmp_path):
    config, parsers = chosen(FORMATS["deepseek-v3.1"].save(tmp_path))
    hijacks.declared()["token_deltas"].undo()
    try:
        with pytest.raises((AssertionError, ValueError)):
            assert_reads(template_of(config), parsers, [sample.ANSWER, Reply(calls=(HARD,))])
    finally:
        hijacks.install()


def prompt_of(folder, *messages, tools=(sample.TOOL,)):
    model = chosen(folder)[0].model_config
    conversation = hf.parse_chat_messages([sample.QUESTION, *messages], model, "string")[0]
    tokenizer = cached_tokenizer_from_config(model)
    return hf.safe_apply_chat_template(
        model, tokenizer, conversation, tools=[*tools] or None, tokenize=False
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "granite3",
            '<|tool_call|>[{"name": "sample_forecast", "arguments": {"city": "Saint Malo"',
        ),
        ("smollm3", '<tool_call>\n{"name": "sample_forecast", "arguments": {"city": "Saint Malo"'),
        (
            "lfm2",
            '<|tool_call_start|>[sample_forecast(city="Saint Malo", days=3)]<|tool_call_end|>',
        ),
    ],
)
def test_a_past_call_reaches_the_model_though_its_template_writes_none(name, text, tmp_path):
    assert text in prompt_of(FORMATS[name].save(tmp_path), sample.CALL.as_message())


def test_tools_and_calls_that_a_template_has_no_place_for_are_refused(tmp_path):
    folder = FORMATS["smollm2"].save(tmp_path)
    with pytest.raises(VLLMValidationError, match="no place for tools"):
        prompt_of(folder)
    with pytest.raises(VLLMValidationError, match="no place for tool calls"):
        prompt_of(folder, sample.CALL.as_message(), tools=())


def test_a_role_that_a_template_drops_is_refused_but_not_a_rerankers(tmp_path):
    folder = FORMATS["smollm2"].save(tmp_path)
    (folder / "chat_template.jinja").write_text(
        "{{ messages[0].content }} {{ messages[1].content }}"
    )
    with pytest.raises(VLLMValidationError, match="the role 'document'"):
        prompt_of(folder, {"role": "document", "content": "Dry."}, tools=())
    model = forecast.configure(str(folder), ["--runner", "pooling"]).model_config
    pair = [{"role": role, "content": role} for role in ("query", "document")]
    arguments = model, cached_tokenizer_from_config(model), pair
    assert hf.safe_apply_chat_template(*arguments, tokenize=False) == "query document"


def test_without_the_hijacks_tools_are_lost_and_nothing_is_chosen(tmp_path):
    for name in ("dropped_tools", "parser_defaults"):
        hijacks.declared()[name].undo()
    try:
        config = forecast.configure(str(FORMATS["qwen3"].save(tmp_path / "a")), [])
        assert not config.structured_outputs_config.reasoning_parser
        model = forecast.configure(str(FORMATS["smollm2"].save(tmp_path / "b")), []).model_config
        arguments = model, cached_tokenizer_from_config(model), [sample.QUESTION]
        text = hf.safe_apply_chat_template(*arguments, tools=[sample.TOOL], tokenize=False)
        assert sample.TOOL_NAME not in text
    finally:
        hijacks.install()
