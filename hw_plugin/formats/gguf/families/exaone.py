"""LG's EXAONE 4, and its mixture of experts."""

from hw_plugin.formats.gguf import keys, names
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, mlp_kinds, named, routing, sliding_layers

TITLE = "EXAONE 4, K-EXAONE"


def _exaone4(file: File, config: Config) -> Config:
    # An older file of the 32B, which has 64 layers, may not name its window.
    window = 4096 if config["num_hidden_layers"] == 64 else 0
    return named("exaone4", "Exaone4ForCausalLM") | sliding_layers(file, 4, window)


def _exaone_moe(file: File, config: Config) -> Config:
    keys.expect(file, ".expert_gating_func", 2)
    found = routing(file, "sigmoid")
    found["num_experts"] = found.pop("n_routed_experts")
    found["num_shared_experts"] = found.pop("n_shared_experts")
    found |= sliding_layers(file, 4) | mlp_kinds(file)
    return found | named("exaone_moe", "ExaoneMoeForCausalLM")


_DENSE = table("post_ffw_norm=post_feedforward_layernorm")
_ROUTED = names.SHARED_EXPERTS | table("exp_probs_b.bias=mlp.e_score_correction_bias")
ARCHITECTURES = {
    "exaone4": Architecture(_exaone4, _DENSE, has_drafts=True),
    "exaone-moe": Architecture(_exaone_moe, _ROUTED, has_drafts=True),
}
