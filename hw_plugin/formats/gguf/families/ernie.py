"""ERNIE 4.5."""

from hw_plugin.formats.gguf import names
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, layer_count, named

TITLE = "ERNIE 4.5"


def _ernie(file: File, config: Config) -> Config:
    return named("ernie4_5", "Ernie4_5ForCausalLM") | {"use_bias": config["attention_bias"]}


def _ernie_moe(file: File, config: Config) -> Config:
    found = _ernie(file, config) | named("ernie4_5_moe", "Ernie4_5_MoeForCausalLM")
    found |= expert_sizes(file, "moe_num_experts", "moe_intermediate_size")
    shared = file.first("ffn_down_shexp.weight")
    return found | {
        "moe_k": config["num_experts_per_tok"],
        "moe_num_shared_experts": shared[1] // found["moe_intermediate_size"] if shared else 0,
        "moe_layer_start_index": file.get(".leading_dense_block_count", 0),
        "moe_layer_end_index": layer_count(file) - 1,
        "moe_layer_interval": file.get(".interleave_moe_layer_step"),
    }


_NAMES = names.MLP | table("exp_probs_b.bias=mlp.moe_statics.e_score_correction_bias")
ARCHITECTURES = {
    "ernie4_5": Architecture(_ernie, _NAMES),
    "ernie4_5-moe": Architecture(_ernie_moe, _NAMES),
}
