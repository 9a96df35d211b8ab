"""MiniMax-M2."""

from hw_plugin.formats.gguf import keys, names
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, named, partly_rotary

TITLE = "MiniMax-M2"


def _minimax(file: File, config: Config) -> Config:
    keys.expect(file, ".expert_gating_func", 2)
    found = named("minimax_m2", "MiniMaxM2ForCausalLM") | partly_rotary(file, config)
    return found | expert_sizes(file, "num_local_experts", "intermediate_size")


_NAMES = names.MIXTRAL | table("exp_probs_b.bias=block_sparse_moe.e_score_correction_bias")
ARCHITECTURES = {"minimax-m2": Architecture(_minimax, _NAMES)}
