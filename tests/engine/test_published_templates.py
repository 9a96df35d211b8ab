"""Parsers and instructions, on each chat template that llama.cpp's tree has from its publishers."""

import functools

import pytest
from vllm.renderers import ChatParams, hf
from vllm.renderers.chat_utils import parse_chat_messages

import hijacks
from hw_plugin.features.chat import instructions
from hw_plugin.features.tool_use import choice, sample
from hw_plugin.features.tool_use.reading import Reader
from hw_plugin.features.tool_use.sample import Reply
from tests.engine import published_templates
from tests.engine.test_tool_formats import assert_reads

# Each line has a tool parser, a reasoning parser, and the templates that get them.
_TABLE = """
apertus - Apertus-8B-Instruct
cohere_command3 cohere_command3 CohereForAI-c4ai-command-r7b-12-2024-tool_use
cohere_command3 cohere_command4 Cohere2MoE
deepseek_v32 qwen3 deepseek-ai-DeepSeek-V3.2
deepseek_v4 qwen3 deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731
gemma4 gemma4 google-gemma-4-31B-it
gigachat3 - GigaChat3-10B-A1.8B GigaChat3.1-10B-A1.8B
glm47 glm47 GLM-4.6 GLM-4.7-Flash Spark2.5 inclusionai-ling-3.0-flash poolside-Laguna-S-2.1
glm47 qwen3 poolside-Laguna-XS-2.1 poolside-Laguna-XS.2
granite optional_think ibm-granite-granite-3.3-2B-Instruct
hermes - MiMo-VL Qwen-Qwen2.5-7B-Instruct ibm-granite-granite-4.0 ibm-granite-granite-4.1
hermes - NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use NousResearch-Hermes-3-Llama-3.1-8B-tool_use
hermes deepseek_v3 Bielik-11B-v3.0-Instruct
hermes qwen3 Qwen-QwQ-32B Qwen-Qwen3-0.6B Reka-Edge
hy_v3 hy_v3 tencent-Hy3
inkling inkling thinkingmachines-Inkling thinkingmachines-Inkling-2-Small
k2_horizon k2_horizon IFM-K2-Horizon
kimi_k2 - Kimi-K2-Instruct moonshotai-Kimi-K2
kimi_k2 optional_think Kimi-K2-Thinking
kimi_k3 kimi_k3 Kimi-K3
lfm2 - LFM2-8B-A1B
lfm2 optional_think LFM2.5-8B-A1B LFM2.5-Instruct LFM2.5-VL
llama3_json - meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct
llama3_json - meta-llama-Llama-3.3-70B-Instruct
minicpm5 qwen3 openbmb-MiniCPM5-1B
minimax_m2 minimax_m2 MiniMax-M2
minimax_m3 minimax_m3 MiniMax-M3
mistral - Mistral-Small-3.2-24B-Instruct-2506 mistralai-Mistral-Nemo-Instruct-2407
mistral - unsloth-mistral-Devstral-Small-2507
mistral mistral mistralai-Ministral-3-14B-Reasoning-2512
muse - muse-glimmer muse-spark
qwen3_coder - Qwen3-Coder
qwen3_coder qwen3 LFM3 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 Qwen3.5-4B StepFun3.5-Flash
seed_oss optional_think ByteDance-Seed-OSS
- qwen3 HuggingFaceTB-SmolLM3-3B NVIDIA-Nemotron-Nano-v2 llama-cpp-deepseek-r1 llama-cpp-rwkv-world
- qwen3 deepseek-ai-DeepSeek-R1-Distill-Llama-8B deepseek-ai-DeepSeek-R1-Distill-Qwen-32B
- qwen3 deepseek-ai-DeepSeek-V3.1
- - Apriel-1.6-15b-Thinker-fixed unsloth-Apriel-1.5 CohereForAI-c4ai-command-r-plus-tool_use
- - MiniMax-M1 meetkai-functionary-medium-v3.1 meetkai-functionary-medium-v3.2
- - upstage-Solar-Open-100B llm-jp-llm-jp-4.1-8b-thinking openai-gpt-oss-120b
- - google-gemma-2-2b-it microsoft-Phi-3.5-mini-instruct Qwen3-ASR
"""
EXPECTED = {
    name: (tools.strip("-"), reasoning.strip("-"))
    for tools, reasoning, *names in map(str.split, _TABLE.strip().splitlines())
    for name in names
}
# These reject a plain chat: they are for speech or translation, or need variables of their own.
NOT_FOR_CHAT = {
    *("MiniMaxAI-MiniMax-Music3-tts", "Zyphra-ZONOS3-Mini-tts", "hexgrad-Kokoro-82M-tts"),
    *("n4ze3m-tiny-voca-tts", "google-translategemma-4b-it"),
    "fireworks-ai-llama-3-firefunction-v2",
}
ANSWERS = '{"name": "Ada", "age": 36}', '{"name": "Ada", "parameters": {}}', '{"a": 1}', "[1, 2]"


@pytest.fixture(scope="module", params=EXPECTED)
def name(request):
    hijacks.install()
    return request.param


template_of = functools.lru_cache(1)(published_templates.template)


def test_every_template_is_listed():
    assert {*published_templates.names()} == EXPECTED.keys() | NOT_FOR_CHAT


def test_the_parsers_that_are_chosen_read_what_it_writes(name):
    template = template_of(name)
    parsers = choice.choose(template, {}, None, None)
    assert parsers == EXPECTED[name]
    replies = [Reply(content=text) for text in ANSWERS]
    if parsers.tools:
        replies.append(sample.CALL)
    if parsers.tools not in ("", "minicpm5"):  # That one wants the sample's required argument.
        replies.append(Reply(calls=((sample.TOOL_NAME, {}),)))
    if any(parsers):
        assert_reads(template, parsers, replies, sizes=(1, 3))


class Renderer:
    """vLLM's own rendering, for a template and a tokenizer that belong to no checkpoint."""

    def __init__(self, template):
        self.template, self.model_config = template, template.model

    def render_messages(self, messages, params):
        form = hf._detect_content_format(self.template.source, default="string")
        conversation = parse_chat_messages(messages, self.model_config, form)[0]
        arguments = self.model_config, self.template.tokenizer, conversation
        options = params.get_apply_chat_template_kwargs() | {"chat_template": self.template.source}
        return conversation, hf.safe_apply_chat_template(*arguments, tokenize=False, **options)


@pytest.mark.parametrize("role", ["system", "developer"])
def test_every_instruction_reaches_the_model_in_its_place(name, role):
    template = template_of(name)
    renderer = Renderer(template)
    has_tools = bool(EXPECTED[name][0]) or name.endswith("tool_use")
    options = {"add_generation_prompt": True, "tools": [sample.TOOL] if has_tools else None}
    params = ChatParams(chat_template_kwargs=options)
    roles = ["system", role, "user", role, "assistant", role, "user", role]
    roles += ["call", "tool", role] * has_tools
    more = {"tool_call_id": sample.call_id(0), "reasoning": ""}
    conversation = [{"role": x, "content": f"Text {n} here."} | more for n, x in enumerate(roles)]
    if has_tools:
        conversation[-3] |= sample.CALL.as_message()

    def prompt(messages):
        placed = instructions.in_place(renderer, params, messages)
        return renderer.render_messages(placed, params)[1]

    whole = prompt(conversation)
    places = [whole.index(each["content"]) for each in conversation if each["content"]]
    assert places[2:] == sorted(places[2:])
    # What the template itself does to earlier turns is the measure of what may change in them.
    plain = [conversation[n] for n in (0, 2, 4, 6)]
    if prompt(plain).startswith(prompt(plain[:2]).partition("Text 2")[0]):
        assert whole.startswith(prompt(conversation[:4]).partition("Text 3")[0])


def mistral_reader():
    return Reader(template_of("Mistral-Small-3.2-24B-Instruct-2506"), "mistral", "", {})


def test_mistral_may_write_a_calls_id_or_leave_it_out():
    hijacks.install()
    reader = mistral_reader()
    output = "[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS]bell[ARGS]{}<|im_end|>"
    expected = Reply(calls=(("clock", {}), ("bell", {})))
    assert reader.whole(output) == reader.streamed(output) == expected
