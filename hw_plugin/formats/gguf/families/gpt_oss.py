"""OpenAI's gpt-oss."""

import functools

from hw_plugin.formats.gguf import layout, tokenizer
from hw_plugin.formats.gguf.architecture import Architecture, Ollama
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, named, sliding_layers

TITLE = "gpt-oss"


def _gpt_oss(file: File, config: Config) -> Config:
    found = named("gpt_oss", "GptOssForCausalLM") | sliding_layers(file, 2) | {"swiglu_limit": 7.0}
    return found | expert_sizes(file, "num_local_experts", "intermediate_size")


def _mend(file: File, written_as: str) -> None:
    if written_as == "gptoss":
        file.assume({".rope.scaling.type": "yarn"})
        file.rename_tensors({"ffn_norm": "post_attention_norm"})
        file.keys[tokenizer.PRE] = "gpt-4o"


_GPT_OSS = table(
    "attn_sinks.weight=self_attn.sinks ffn_gate_inp=mlp.router "
    "ffn_gate_up_exps.weight=mlp.experts.gate_up_proj ffn_down_exps.weight=mlp.experts.down_proj "
    "ffn_gate_up_exps.bias=mlp.experts.gate_up_proj_bias "
    "ffn_down_exps.bias=mlp.experts.down_proj_bias"
)

_STEPS = (
    layout.split_qkv,
    functools.partial(layout.join_gates, alternate=True),
    layout.transpose_experts,
)
ARCHITECTURES = {
    "gpt-oss": Architecture(_gpt_oss, _GPT_OSS, _STEPS, ollama=Ollama("gptoss", "gpt-4o", _mend))
}
