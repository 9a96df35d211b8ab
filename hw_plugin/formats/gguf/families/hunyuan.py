"""Tencent's Hunyuan 3."""

from hw_plugin.formats.gguf import keys, names
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, mlp_kinds, named, routing

TITLE = "Hunyuan 3"


def _hy_v3(file: File, config: Config) -> Config:
    keys.expect(file, ".expert_gating_func", 0, 2)
    keys.expect(file, ".expert_weights_norm", True)
    found = routing(file, "sigmoid")
    return (named("hy_v3", "HYV3ForCausalLM") | mlp_kinds(file)) | {
        "num_experts": found["n_routed_experts"],
        "num_shared_experts": found["n_shared_experts"],
        "moe_intermediate_size": found["moe_intermediate_size"],
        "router_scaling_factor": found["routed_scaling_factor"],
    }


_NAMES = {
    name: path.replace("shared_experts", "shared_mlp")
    for name, path in names.SHARED_EXPERTS.items()
} | table("ffn_gate_inp=mlp.router.gate exp_probs_b=mlp.expert_bias")
ARCHITECTURES = {"hy_v3": Architecture(_hy_v3, _NAMES, has_drafts=True)}
