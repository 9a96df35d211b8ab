"""Chat templates for each family's format of calls and reasoning, and folders that hold them."""

import json
from dataclasses import dataclass

import openai_harmony
import pytest
import tiktoken.load
import transformers as hf
from tiktoken_ext import openai_public
from tokenizers import AddedToken
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.engine.parity import SMOL

NAME, ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
VALUE = "{{ value if value is string else value | tojson }}"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
THINK = "<think>\n{{ message.reasoning_content }}\n</think>\n\n"


def each_argument(text):
    return "{% for key, value in call.function.arguments.items() %}" + text + "{% endfor %}"


def each_call(text, between=""):
    gap = "{{ '' if loop.last else " + json.dumps(between) + " }}"
    return "{% for call in message.tool_calls %}" + text + gap + "{% endfor %}"


def switched(on, off, name="enable_thinking", default="true"):
    return f"{{% if {name} | default({default}) %}}{on}{{% else %}}{off}{{% endif %}}"


@dataclass
class Format:
    parsers: tuple[str, str]  # For tools, and for reasoning.
    calls: str = ""  # Empty where the template leaves them to the caller.
    special: str = ""  # Tokens that are left out of the text, unless a parser asks for them.
    plain: str = ""
    reasoning: str = ""
    after_prompt: str = ""
    system: str = ""
    tools: str = "Tools: {{ tools | tojson }}"
    assistant: str = "<|im_start|>assistant\n"
    end: str = "<|im_end|>"
    several: bool = True  # Whether one turn may have several calls.

    def template(self):
        return (
            f"{self.system}{{% if tools %}}{self.tools}{{% endif %}}"
            "{% for message in messages %}{% if message.role == 'assistant' %}"
            f"{self.assistant}{{% if message.reasoning_content %}}{self.reasoning}{{% endif %}}"
            f"{{{{ message.content }}}}{{% if message.tool_calls %}}{self.calls}{{% endif %}}"
            "{% else %}<|im_start|>{{ message.role }}\n{{ message.content }}"
            f"{{% endif %}}{self.end}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{self.assistant}{self.after_prompt}{{% endif %}}"
        )

    def save(self, folder, **more):
        tokenizer = hf.AutoTokenizer.from_pretrained(SMOL, **more)
        for names, special in ((self.special, True), (self.plain, False)):
            tokenizer.add_tokens(
                [AddedToken(name, special=special, normalized=False) for name in names.split()]
            )
        tokenizer.chat_template = self.template()
        tokenizer.save_pretrained(folder)
        hf.LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=50000).save_pretrained(folder)
        return folder


TAGS = "<tool_call> </tool_call> <think> </think>"
HERMES = each_call(f"<tool_call>\n{OBJECT}\n</tool_call>", "\n")
XML = each_call(
    f"<tool_call>\n<function={NAME}>\n"
    + each_argument("<parameter={{ key }}>\n" + VALUE + "\n</parameter>\n")
    + "</function>\n</tool_call>",
    "\n",
)
NO_THOUGHT = "<think>\n\n</think>\n\n"
GLM_ARGUMENT = "<arg_key>{{ key }}</arg_key>%s<arg_value>" + VALUE + "</arg_value>%s"
GLM_TOKENS = f"{TAGS} <arg_key> </arg_key> <arg_value> </arg_value>"
GEMMA_VALUE = """{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value | tojson }}"""
DEEPSEEK = "<\uff5ctool\u2581%s\uff5c>"
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR = DEEPSEEK_TOKENS = [
    DEEPSEEK % name.replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
]
CUTS_REASONING = "{% set unused = '</think>' %}"

FORMATS = {
    "qwen2.5": Format(("hermes", ""), HERMES, plain="<tool_call> </tool_call>"),
    "qwen3": Format(
        ("hermes", "qwen3"), HERMES, "", TAGS, THINK, after_prompt=switched("", NO_THOUGHT)
    ),
    # Its template can write reasoning, but the model never does.
    "qwen3-instruct": Format(("hermes", "optional_think"), HERMES, "", TAGS, THINK),
    "qwen3-thinking": Format(("hermes", "qwen3"), HERMES, "", TAGS, THINK, "<think>\n"),
    "qwen3-coder": Format(("qwen3_coder", ""), XML, plain=TAGS),
    "qwen3.5": Format(
        ("qwen3_coder", "qwen3"), XML, "", TAGS, THINK, switched("<think>\n", NO_THOUGHT)
    ),
    "llama3": Format(
        ("llama3_json", ""),
        each_call(OBJECT.replace('"arguments"', '"parameters"')),
        "<|python_tag|> <|eot_id|>",
        end="<|eot_id|>",
        several=False,
    ),
    "mistral-nemo": Format(
        ("mistral", ""),
        "[TOOL_CALLS][" + each_call(OBJECT[:-1] + ', "id": "{{ call.id }}"}', ", ") + "]",
        "[TOOL_CALLS]",
    ),
    "mistral-small": Format(
        ("mistral", ""),
        each_call(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ call.id }}}}[ARGS]{ARGUMENTS}"),
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
    ),
    "gemma4": Format(
        ("gemma4", "gemma4"),
        each_call(
            f"<|tool_call>call:{NAME}{{{{ '{{' }}}}"
            + each_argument("{{ key }}:" + GEMMA_VALUE + "{{ '' if loop.last else ',' }}")
            + "}<tool_call|>"
        ),
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|think|> <|turn> <turn|>',
        reasoning="<|channel>thought\n{{ message.reasoning_content }}\n<channel|>",
        after_prompt=switched("", "<|channel>thought\n<channel|>", default="false"),
        system=switched("<|think|>", "", default="false"),
        assistant="<|turn>model\n",
        end="<turn|>",
    ),
    "granite3": Format(
        ("granite", ""), special="<|tool_call|>", tools="Use <|tool_call|>. {{ tools | tojson }}"
    ),
    "granite4": Format(("hermes", ""), HERMES, plain=TAGS),
    "glm4.5": Format(
        ("glm47", "glm47"),
        each_call(
            f"\n<tool_call>{NAME}\n{each_argument(GLM_ARGUMENT % (chr(10), chr(10)))}</tool_call>"
        ),
        plain=GLM_TOKENS,
        reasoning="<think>{{ message.reasoning_content }}</think>",
        after_prompt=switched("", "<think></think>"),
    ),
    "glm4.7": Format(
        ("glm47", "glm47"),
        each_call(f"<tool_call>{NAME}{each_argument(GLM_ARGUMENT % ('', ''))}</tool_call>"),
        plain=GLM_TOKENS,
        reasoning="<think>{{ message.reasoning_content }}</think>",
        after_prompt=switched("<think>", "</think>"),
    ),
    "deepseek-v3.1": Format(
        ("deepseek_v31", "qwen3"),
        CALLS_BEGIN + each_call(CALL_BEGIN + NAME + SEPARATOR + ARGUMENTS + CALL_END) + CALLS_END,
        plain=" ".join([*DEEPSEEK_TOKENS, "<think> </think>"]),
        after_prompt=switched("<think>", "</think>", "thinking", "false"),
    ),
    "deepseek-r1": Format(
        ("", "qwen3"), plain=TAGS, after_prompt="<think>\n", system=CUTS_REASONING, tools=""
    ),
    "minimax-m2": Format(
        ("minimax_m2", "minimax_m2"),
        "<minimax:tool_call>\n"
        + each_call(
            f'<invoke name="{NAME}">\n'
            + each_argument('<parameter name="{{ key }}">' + VALUE + "</parameter>\n")
            + "</invoke>\n"
        )
        + "</minimax:tool_call>",
        plain="<minimax:tool_call> </minimax:tool_call> <think> </think>",
        reasoning=THINK,
        after_prompt="<think>\n",
    ),
    "lfm2": Format(("lfm2", ""), special="<|tool_call_start|> <|tool_call_end|>"),
    "smollm2": Format(("", ""), tools=""),
    "smollm3": Format(
        ("hermes", "qwen3"),
        plain=TAGS,
        after_prompt=switched("", NO_THOUGHT),
        tools="Put each call in <tool_call></tool_call>. {{ tools | tojson }}",
    ),
}

HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for message in messages %}<|start|>{{ message.role }}"
    "{% if message.role != 'assistant' %}<|message|>{{ message.content }}<|end|>{% else %}"
    "{% if message.reasoning_content %}<|channel|>analysis<|message|>"
    "{{ message.reasoning_content }}<|end|><|start|>assistant{% endif %}"
    "{% for call in message.tool_calls or [] %}"
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ message.content }}<|return|>{% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_FIRST_SPECIAL, _LAST_SPECIAL = 199998, 200018


def harmony_tokenizer():
    """gpt-oss's own, from the vocabulary that comes with vLLM's package for its format."""
    encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")
    ranks = {
        encoding.decode([token], "surrogateescape").encode(errors="surrogateescape"): token
        for token in range(_FIRST_SPECIAL)
    }
    special = [encoding.decode([token]) for token in range(_FIRST_SPECIAL, _LAST_SPECIAL + 1)]
    with pytest.MonkeyPatch.context() as patch:
        for module in (tiktoken.load, openai_public):
            patch.setattr(module, "load_tiktoken_bpe", lambda *_, **__: ranks)
        pattern = openai_public.o200k_base()["pat_str"]
        converted = TikTokenConverter(pattern=pattern, extra_special_tokens=special).converted()
    return hf.TokenizersBackend(
        tokenizer_object=converted,
        bos_token="<|startoftext|>",
        eos_token="<|return|>",
        chat_template=HARMONY,
    )
