"""Arcee's Trinity models."""

from hw_plugin.formats.gguf import keys, names
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, named, routing, sliding_layers

TITLE = "AFMoE"


def _afmoe(file: File, config: Config) -> Config:
    keys.expect(file, ".expert_gating_func", 0, 2)
    keys.expect(file, ".expert_weights_norm", True)
    for key in (".expert_group_count", ".expert_group_used_count"):
        keys.expect(file, key, 0, 1)
    found = routing(file, "sigmoid")
    return (named("afmoe", "AfmoeForCausalLM") | sliding_layers(file, 4)) | {
        "num_experts": found["n_routed_experts"],
        "num_shared_experts": found["n_shared_experts"],
        "moe_intermediate_size": found["moe_intermediate_size"],
        "num_dense_layers": found["first_k_dense_replace"],
        "route_scale": found["routed_scaling_factor"],
        "mup_enabled": True,
    }


_NAMES = names.SHARED_EXPERTS | table(
    "attn_gate=self_attn.gate_proj ffn_norm=pre_mlp_layernorm post_ffw_norm=post_mlp_layernorm "
    "ffn_gate_inp=mlp.router.gate exp_probs_b.bias=mlp.expert_bias"
)
ARCHITECTURES = {"afmoe": Architecture(_afmoe, _NAMES)}
