"""Phi."""

from hw_plugin.formats.gguf import names
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, named, partly_rotary, present

TITLE = "Phi"


def _phi2(file: File, config: Config) -> Config:
    found = named("phi", "PhiForCausalLM") | partly_rotary(file, config)
    return found | {"hidden_act": "gelu_new"}


def _phi3(file: File, config: Config) -> Config:
    found = named("phi3", "Phi3ForCausalLM") | partly_rotary(file, config)
    found |= present(file, original_max_position_embeddings=".rope.scaling.original_context_length")
    return found | {"sliding_window": file.get(".attention.sliding_window", 0) or None}


def _phimoe(file: File, config: Config) -> Config:
    found = _phi3(file, config) | named("phimoe", "PhiMoEForCausalLM")
    return (
        found
        | expert_sizes(file, "num_local_experts", "intermediate_size")
        | {"lm_head_bias": file.has("output.bias")}
    )


_PHI2 = table(
    "attn_output=self_attn.dense ffn_up=mlp.fc1 ffn_down=mlp.fc2 output_norm=model.final_layernorm"
)
_PHI3 = table("attn_qkv=self_attn.qkv_proj ffn_up=mlp.gate_up_proj")
ARCHITECTURES = {
    "phi2": Architecture(_phi2, _PHI2),
    "phi3": Architecture(_phi3, _PHI3, rearrange=()),
    "phimoe": Architecture(_phimoe, names.MIXTRAL),
}
