"""Mamba-2, Jamba, Falcon-H1."""

from hw_plugin.formats.gguf import layout, names, state_spaces
from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, expert_sizes, layer_count, layers_with, named

TITLE = "Mamba-2, Jamba, Falcon-H1"


def _mamba2(file: File, config: Config) -> Config:
    layer = state_spaces.mamba2_layer(file, config)
    for name in ("rope_parameters", "num_attention_heads", "num_key_value_heads"):
        del config[name]
    return named("mamba2", "Mamba2ForCausalLM") | {
        "intermediate_size": file.get(".ssm.inner_size"),
        "expand": layer["mamba_expand"],
        "num_heads": layer["mamba_n_heads"],
        "head_dim": layer["mamba_d_head"],
        "state_size": layer["mamba_d_state"],
        "conv_kernel": layer["mamba_d_conv"],
        "n_groups": layer["mamba_n_groups"],
        "use_conv_bias": layer["mamba_conv_bias"],
        "layer_norm_epsilon": config["rms_norm_eps"],
    }


def _falcon_h1(file: File, config: Config) -> Config:
    """Returns Falcon-H1's settings. The converter has folded its multipliers into the weights."""
    return (named("falcon_h1", "FalconH1ForCausalLM") | state_spaces.mamba2_layer(file, config)) | {
        "mamba_d_ssm": file.get(".ssm.inner_size"),
        "mamba_rms_norm": file.has("ssm_norm.weight"),
        "mamba_norm_before_gate": False,
        "mlp_bias": file.has("ffn_down.bias"),
    }


def _period(file: File, kind: str, tensor: str) -> Config:
    """Returns the period and offset of a kind of layer, which Jamba can only space evenly."""
    places = [n for n, has in enumerate(layers_with(file, tensor)) if has]
    period = places[1] - places[0] if len(places) > 1 else layer_count(file)
    return {f"{kind}_layer_period": period, f"{kind}_layer_offset": places[0] if places else 0}


def _jamba(file: File, config: Config) -> Config:
    del config["rope_parameters"]
    found = named("jamba", "JambaForCausalLM") | state_spaces.mamba_layer(file, config)
    found |= _period(file, "attn", "attn_output.weight")
    found |= _period(file, "expert", "ffn_gate_inp.weight")
    found |= {"mamba_dt_rank": file.get(".ssm.time_step_rank"), "num_experts": 1}
    return found | expert_sizes(file, "num_experts", "intermediate_size")


def _name_norm(layer: Layer, config: Config, file: File) -> None:
    """Gives Falcon-H1's norm the suffix that the converter leaves out."""
    if "ffn_norm" in layer:
        layer["ffn_norm.weight"] = layer.pop("ffn_norm")


_FALCON_H1 = (
    state_spaces.NAMES
    | names.FEED_FORWARD
    | table("output_norm=model.final_layernorm ffn_norm=pre_ff_layernorm")
)

_JAMBA = _FALCON_H1 | table(
    "ffn_gate_inp=feed_forward.router ssm_x=mamba.x_proj ssm_dt=mamba.dt_proj "
    "ssm_dt.bias=mamba.dt_proj.bias ssm_dt_norm=mamba.dt_layernorm ssm_b_norm=mamba.b_layernorm "
    "ssm_c_norm=mamba.c_layernorm"
)

_STEPS = layout.split_qkv, state_spaces.restore
ARCHITECTURES = {
    "mamba2": Architecture(_mamba2, state_spaces.BACKBONE, _STEPS),
    "jamba": Architecture(_jamba, _JAMBA, _STEPS),
    "falcon-h1": Architecture(_falcon_h1, _FALCON_H1, (*_STEPS, _name_norm)),
}
