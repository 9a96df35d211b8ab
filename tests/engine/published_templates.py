"""The published chat templates in llama.cpp's tree, each with a stand-in for its tokenizer."""

import copy
import functools
import re

import transformers as hf
from tokenizers import AddedToken
from vllm.config import ModelConfig
from vllm.tokenizers.hf import get_cached_tokenizer

from hw_plugin.features.tool_use.template import ChatTemplate
from tests.engine import llama_cpp
from tests.engine.parity import SMOL

# Publishers give a token to each marker of these shapes.
_MARKER = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}>|<[\w|]+\|>|</?[\w:|]{2,30}>|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\[|\]~!?b[\[\]]|\[e~\["
)
_LFM2 = {"tokens": "<|tool_call_start|> <|tool_call_end|>"}
_HY3 = "think tool_calls tool_call tool_sep arg_key arg_value"
# What the real tokenizer has, and its template does not spell out.
_TOKENIZERS = {
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": {"eos_token": "<|END_OF_TURN_TOKEN|>"},
    "IFM-K2-Horizon": {"tokens": "<ifm|think> </ifm|think>"},
    "LFM2-8B-A1B": _LFM2,
    "LFM2.5-Instruct": _LFM2,
    "tencent-Hy3": {
        "token_suffix": ":opensource",
        "tokens": " ".join(f"<{x}{tag}:opensource>" for tag in _HY3.split() for x in ("", "/")),
    },
}


def folder():
    return llama_cpp.source() / "models/templates"


def names():
    return sorted(file.stem for file in folder().glob("*.jinja"))


@functools.cache
def _model(is_cohere):
    """vLLM's parser for Cohere asks for the architecture."""
    changes = {"architectures": ["Cohere2ForCausalLM"]} if is_cohere else {}
    return ModelConfig(SMOL, hf_overrides=changes)


@functools.cache
def _tokenizer():
    return hf.AutoTokenizer.from_pretrained(SMOL)


def template(name):
    model, tokenizer = _model(name.startswith("Cohere")), copy.deepcopy(_tokenizer())
    source = tokenizer.chat_template = (folder() / f"{name}.jinja").read_text()
    own = dict(_TOKENIZERS.get(name, {}))
    markers = dict.fromkeys(_MARKER.findall(source) + own.pop("tokens", "").split())
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in markers])
    tokenizer.init_kwargs |= own
    tokenizer.eos_token = own.get("eos_token", tokenizer.eos_token)
    return ChatTemplate(model, get_cached_tokenizer(tokenizer), source)
