"""Architectures with recurrent layers, and the plain forms of those families."""

from collections.abc import Callable

from hw_plugin.quantization.gguf.configs import keys
from hw_plugin.quantization.gguf.configs.common import (
    Config,
    expert_sizes,
    layer_count,
    layers_with,
    named,
    partly_rotary,
    routing,
)
from hw_plugin.quantization.gguf.container import File


def _delta_net(file: File, config: Config) -> Config:
    is_linear = layers_with(file, "ssm_a")
    keys.expect(file, ".ssm.v_head_reordered", file.architecture != "qwen3next")
    return partly_rotary(file, config) | {
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "linear_conv_kernel_dim": file.get(".ssm.conv_kernel"),
        "linear_key_head_dim": file.get(".ssm.state_size"),
        "linear_num_key_heads": file.get(".ssm.group_count"),
        "linear_num_value_heads": file.get(".ssm.time_step_rank"),
        "linear_value_head_dim": file.get(".ssm.inner_size") // file.get(".ssm.time_step_rank"),
    }


def qwen(model_type: str, architecture: str) -> Callable[[File, Config], Config]:
    def read(file: File, config: Config) -> Config:
        found = named(model_type, architecture) | {
            "norm_topk_prob": file.get(".norm_top_k_prob", model_type != "qwen2_moe")
        }
        if shared := file.first("ffn_down_shexp.weight"):
            found["shared_expert_intermediate_size"] = shared[1]
        if file.has("ssm_conv1d.weight"):
            found |= _delta_net(file, config)
        return found | expert_sizes(file, "num_experts", "moe_intermediate_size")

    return read


def _mamba_layer(file: File, config: Config) -> Config:
    return {
        "mamba_expand": file.get(".ssm.inner_size") // config["hidden_size"],
        "mamba_d_state": file.get(".ssm.state_size"),
        "mamba_d_conv": file.get(".ssm.conv_kernel"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }


def _mamba2_layer(file: File, config: Config) -> Config:
    heads = file.get(".ssm.time_step_rank")
    return _mamba_layer(file, config) | {
        "mamba_n_heads": heads,
        "mamba_d_head": file.get(".ssm.inner_size") // heads,
        "mamba_n_groups": file.get(".ssm.group_count"),
    }


def granite(file: File, config: Config) -> Config:
    found = {
        "attention_multiplier": file.get(".attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": file.get(".embedding_scale", 0) or 1.0,
        "residual_multiplier": file.get(".residual_scale", 0) or 1.0,
        "logits_scaling": file.get(".logit_scale", 0) or 1.0,
    } | expert_sizes(file, "num_local_experts", "intermediate_size")
    is_hybrid = file.has("ssm_conv1d.weight")
    if not is_hybrid:
        keys.expect(file, ".rope.scaling.finetuned", True)
    if not (is_hybrid or file.has("ffn_down_shexp.weight")):
        if "num_local_experts" in found:
            return found | named("granitemoe", "GraniteMoeForCausalLM")
        return found | named("granite", "GraniteForCausalLM")
    shared = file.shape(f"blk.0.ffn_down{'_shexp' * ('num_local_experts' in found)}.weight")[1]
    found["shared_intermediate_size"] = shared
    if not is_hybrid:
        return found | named("granitemoeshared", "GraniteMoeSharedForCausalLM")
    is_mamba = layers_with(file, "ssm_a")
    return named("granitemoehybrid", "GraniteMoeHybridForCausalLM") | {
        "num_local_experts": 0,
        **found,
        "layer_types": ["mamba" if mamba else "attention" for mamba in is_mamba],
        "position_embedding_type": "rope" if file.get(".rope.scaling.finetuned", True) else "nope",
        **_mamba2_layer(file, config),
    }


def falcon_h1(file: File, config: Config) -> Config:
    """The converter has folded the model's many multipliers into its weights."""
    return (named("falcon_h1", "FalconH1ForCausalLM") | _mamba2_layer(file, config)) | {
        "mamba_d_ssm": file.get(".ssm.inner_size"),
        "mamba_rms_norm": file.has("ssm_norm.weight"),
        "mamba_norm_before_gate": False,
        "mlp_bias": file.has("ffn_down.bias"),
    }


def mamba2(file: File, config: Config) -> Config:
    layer = _mamba2_layer(file, config)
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


def nemotron_h(file: File, config: Config) -> Config:
    layer = _mamba2_layer(file, config)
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


def _period(file: File, kind: str, tensor: str) -> Config:
    """Jamba's configuration can only place a kind of layer at even intervals."""
    places = [n for n, has in enumerate(layers_with(file, tensor)) if has]
    period = places[1] - places[0] if len(places) > 1 else layer_count(file)
    return {f"{kind}_layer_period": period, f"{kind}_layer_offset": places[0] if places else 0}


def jamba(file: File, config: Config) -> Config:
    del config["rope_parameters"]
    found = named("jamba", "JambaForCausalLM") | _mamba_layer(file, config)
    found |= _period(file, "attn", "attn_output.weight")
    found |= _period(file, "expert", "ffn_gate_inp.weight")
    found |= {"mamba_dt_rank": file.get(".ssm.time_step_rank"), "num_experts": 1}
    return found | expert_sizes(file, "num_experts", "intermediate_size")


def lfm2(file: File, config: Config) -> Config:
    is_conv = layers_with(file, "shortconv.conv.weight")
    found = {
        "layer_types": ["conv" if conv else "full_attention" for conv in is_conv],
        "conv_L_cache": file.get(".shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
    }
    if not (sizes := expert_sizes(file, "num_experts", "moe_intermediate_size")):
        return found | named("lfm2", "Lfm2ForCausalLM") | {"block_auto_adjust_ff_dim": False}
    keys.expect(file, ".expert_gating_func", 2)
    return (found | sizes | named("lfm2_moe", "Lfm2MoeForCausalLM")) | {
        "num_dense_layers": layers_with(file, "ffn_gate_inp.weight").index(True),
        "use_expert_bias": file.has("exp_probs_b.bias"),
        "routed_scaling_factor": file.get(".expert_weights_scale", 0) or 1.0,
    }
