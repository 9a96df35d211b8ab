"""A GGUF file's special tokens, splitting and chat templates."""

import pytest
from jinja2 import TemplateError
from tokenizers import Regex, pre_tokenizers

from hw_plugin.formats.gguf import special_tokens, splitting, tokenizer
from hw_plugin.formats.gguf.container import File
from tests.engine import llama_cpp

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Why?"},
]
TOOLS = [{"type": "function", "function": {"name": "look"}}]
TEMPLATE = "tokenizer.chat_template"


def vocabulary(name, **keys):
    file = File(llama_cpp.source() / f"models/ggml-vocab-{name}.gguf")
    file.keys = {key: x for key, x in file.keys.items() if not key.startswith(TEMPLATE)} | keys
    return file


def rendered(built, **options):
    return built.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True, **options)


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gemma-4", {1, 106, 50}),
        ("llama-bpe", {128001, 128009}),
        ("phi-3", {2, 32000, 32007}),
        ("qwen2", {128247, 151643, 151645}),  # The first is </s>, as a plain word.
    ],
)
def test_end_tokens(name, ends):
    assert {*special_tokens.ends_of_text(vocabulary(name))} == ends


def test_phi_3_drops_the_whitespace_after_a_special_token():
    built = tokenizer.build(vocabulary("phi-3"))
    assert built.encode("<|user|>\nHi<|end|>\n<|assistant|>") == [1, 32010, 6324, 32007, 32001]


def test_kimi_keeps_han_apart():
    steps = [pre_tokenizers.Split(Regex(x), "isolated") for x in splitting.PATTERNS["kimi-k2"]]
    words = pre_tokenizers.Sequence(steps).pre_tokenize_str("ab\u4f60\u597dCd's 12345 a/\n/")
    assert "|".join(word for word, _ in words) == "ab|\u4f60\u597d|Cd's| |123|45| a|/\n|/"


def test_a_request_with_tools_gets_the_template_for_tools():
    keys = {TEMPLATE: "plain", f"{TEMPLATE}.rag": "rag"}
    keys[f"{TEMPLATE}.tool_use"] = "{{ tools[0].function.name }}"
    built = tokenizer.build(vocabulary("refact", **keys))
    assert (rendered(built), rendered(built, tools=TOOLS)) == ("plain", "look")


def test_a_chat_starts_with_the_token_that_llama_cpp_adds():
    built = tokenizer.build(vocabulary("llama-spm", **{TEMPLATE: "{{ messages[1].content }}"}))
    assert rendered(built) == "<s>Hi"


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("qwen2", "Qwen-Qwen2.5-7B-Instruct"),
        ("phi-3", "microsoft-Phi-3.5-mini-instruct"),
        ("gemma-4", "google-gemma-4-31B-it"),
    ],
)
def test_a_file_with_no_template_gets_its_familys(name, original):
    template = (llama_cpp.source() / f"models/templates/{original}.jinja").read_text()
    expected = rendered(tokenizer.build(vocabulary(name, **{TEMPLATE: template})))
    built = tokenizer.build(vocabulary(name))
    # Only the large Gemma 4 models are given an empty thought to start with.
    assert rendered(built) == expected.removesuffix("<|channel>thought\n<channel|>")
    with pytest.raises(TemplateError, match="Tools need a chat template"):
        rendered(built, tools=TOOLS)
