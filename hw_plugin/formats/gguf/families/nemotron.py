"""Nemotron-H."""

from dataclasses import replace

from hw_plugin.formats.gguf import layout, names, state_spaces
from hw_plugin.formats.gguf.architecture import Architecture, Mtp, Ollama
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, layer_count, named, routing

TITLE = "Nemotron-H"


def _nemotron_h(file: File, config: Config) -> Config:
    layer = state_spaces.mamba2_layer(file, config)
    file.get(".rope.dimension_count", None)  # The converter writes it, and no layer rotates.
    marks = {
        "M": "ssm_a",
        "*": "attn_output.weight",
        "E": "ffn_gate_inp.weight",
        "-": "ffn_up.weight",
    }
    pattern = "".join(
        next(mark for mark, name in marks.items() if f"blk.{n}.{name}" in file.tensors)
        for n in range(layer_count(file))
    )
    found = named("nemotron_h", "NemotronHForCausalLM") | routing(file, "sigmoid")
    if shared := file.first("ffn_down_shexp.weight"):
        found |= {"n_shared_experts": 1, "moe_shared_expert_intermediate_size": shared[1]}
    if latent := file.first("ffn_latent_down.weight"):
        found["moe_latent_size"] = latent[0]
    return found | {
        "hybrid_override_pattern": pattern,
        "mamba_num_heads": layer["mamba_n_heads"],
        "mamba_head_dim": layer["mamba_d_head"],
        "ssm_state_size": layer["mamba_d_state"],
        "conv_kernel": layer["mamba_d_conv"],
        "n_groups": layer["mamba_n_groups"],
        "use_conv_bias": layer["mamba_conv_bias"],
        "mlp_bias": file.has("ffn_down.bias"),
        "layer_norm_epsilon": config.get("rms_norm_eps") or config["layer_norm_eps"],
    }


_NAMES = state_spaces.BACKBONE | table(
    "ffn_latent_down=mixer.fc1_latent_proj ffn_latent_up=mixer.fc2_latent_proj"
)
_STEPS = layout.split_qkv, layout.unpair_halves, state_spaces.restore
# The converter folds the module's two layers, of attention and of experts, into one block.
_MTP = Mtp(
    "num_nextn_predict_layers",
    "mtp.layers",
    {name: f".0.{_NAMES[name]}" for name in (*names.ATTENTION, "attn_norm")}
    | {name: f".1.{_NAMES[name]}" for name in (*names.MLP, "ffn_latent_down", "ffn_latent_up")}
    | table(
        "nextn.eh_proj=.0.eh_proj nextn.enorm=.0.enorm nextn.hnorm=.0.hnorm "
        "post_attention_norm=.1.norm nextn.shared_head_norm=.1.final_layernorm"
    ),
)
_NEMOTRON_H = Architecture(_nemotron_h, _NAMES, _STEPS, has_drafts=True, mtp=_MTP)
ARCHITECTURES = {
    "nemotron_h": replace(_NEMOTRON_H, ollama=Ollama("nemotron_h_omni")),
    "nemotron_h_moe": _NEMOTRON_H,
}
