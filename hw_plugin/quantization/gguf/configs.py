"""The config.json that each of llama.cpp's architectures was converted from.

Where a file does not say something, these assume what llama.cpp does.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hw_plugin.quantization.gguf import rope
from hw_plugin.quantization.gguf.container import File, refuse_file

Config = dict[str, Any]
_MOST_LAYERS = 1024


def layer_count(file: File) -> int:
    """Layers that predict further tokens come last, and are left out."""
    count = file.get(".block_count") - file.get(".nextn_predict_layers", 0)
    if not 0 < count <= min(_MOST_LAYERS, len(file.tensors)):
        refuse_file(file.path, f"its header claims {count:,} layers", "Download it again")
    return count


def _per_layer(file: File, key: str, *default: object) -> list[Any]:
    value = file.get(key, *default)
    return value if isinstance(value, list) else [value] * layer_count(file)


def _named(model_type: str, architecture: str) -> Config:
    return {"model_type": model_type, "architectures": [architecture]}


def _read(file: File, **keys: str) -> Config:
    """The settings whose keys the file has."""
    return {name: file.get(key) for name, key in keys.items() if file.get(key, None) is not None}


def _common(file: File) -> Config:
    vocabulary, width = file.shape("token_embd.weight")
    heads = max(_per_layer(file, ".attention.head_count"))
    mlp = next((name for name in file.tensors if name.endswith("ffn_down.weight")), None)
    if width != file.get(".embedding_length") or not 0 < heads <= width:
        refuse_file(
            file.path, "its header's sizes are not those of its tensors", "Download it again"
        )
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layer_count(file),
        "num_attention_heads": heads,
        "num_key_value_heads": max(_per_layer(file, ".attention.head_count_kv", heads)),
        "head_dim": file.get(".attention.key_length", width // heads),
        "intermediate_size": file.shape(mlp)[1] if mlp else file.get(".feed_forward_length", width),
        "max_position_embeddings": file.get(".context_length"),
        "rope_parameters": rope.parameters(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": file.has("attn_q.bias") or file.has("attn_qkv.bias"),
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id", None),
        "eos_token_id": file.get("tokenizer.ggml.eos_token_id", None),
        "pad_token_id": None,
    } | _read(
        file,
        rms_norm_eps=".attention.layer_norm_rms_epsilon",
        layer_norm_eps=".attention.layer_norm_epsilon",
        num_experts_per_tok=".expert_used_count",
    )


def _experts(file: File, count: str, size: str) -> Config:
    """With their number and their width under these names."""
    name = next((name for name in file.tensors if name.endswith("ffn_down_exps.weight")), None)
    return {count: file.shape(name)[0], size: file.shape(name)[2]} if name else {}


def _partly_rotary(file: File, config: Config) -> Config:
    share = file.get(".rope.dimension_count", config["head_dim"]) / config["head_dim"]
    return {"rope_parameters": config["rope_parameters"] | {"partial_rotary_factor": share}}


def _llama(file: File, config: Config) -> Config:
    if experts := _experts(file, "num_local_experts", "intermediate_size"):
        return _named("mixtral", "MixtralForCausalLM") | experts
    return _named("llama", "LlamaForCausalLM") | {"mlp_bias": file.has("ffn_down.bias")}


def _mistral3(file: File, config: Config) -> Config:
    found = _named("mistral", "MistralForCausalLM") | {"sliding_window": None}
    if beta := file.get(".attention.temperature_scale", 0):
        context = file.get(".rope.scaling.original_context_length")
        found["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": context}
    return found


def _qwen(model_type: str, architecture: str) -> Callable[[File, Config], Config]:
    def read(file: File, config: Config) -> Config:
        found = _named(model_type, architecture) | {"norm_topk_prob": model_type != "qwen2_moe"}
        if file.has("ffn_down_shexp.weight"):
            found["shared_expert_intermediate_size"] = file.shape("blk.0.ffn_down_shexp.weight")[1]
        if file.has("ssm_conv1d.weight"):
            found |= _delta_net(file, config)
        return found | _experts(file, "num_experts", "moe_intermediate_size")

    return read


def _delta_net(file: File, config: Config) -> Config:
    is_linear = (f"blk.{n}.ssm_a" in file.tensors for n in range(layer_count(file)))
    return _partly_rotary(file, config) | {
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "linear_conv_kernel_dim": file.get(".ssm.conv_kernel"),
        "linear_key_head_dim": file.get(".ssm.state_size"),
        "linear_num_key_heads": file.get(".ssm.group_count"),
        "linear_num_value_heads": file.get(".ssm.time_step_rank"),
        "linear_value_head_dim": file.get(".ssm.inner_size") // file.get(".ssm.time_step_rank"),
    }


def _sliding(file: File, period: int) -> Config:
    """The last layer of each period attends in full."""
    window = file.get(".attention.sliding_window", 0)
    slides = file.get(".attention.sliding_window_pattern", period)
    if not isinstance(slides, list):
        slides = [window and (n + 1) % slides for n in range(layer_count(file))]
    kinds = ["sliding_attention" if slide else "full_attention" for slide in slides]
    return {"layer_types": kinds, "sliding_window": window or None}


def _gemma(file: File, config: Config, period: int, layers_of_27b: int = 0) -> Config:
    is_27b = layer_count(file) == layers_of_27b
    width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return _sliding(file, period) | {
        "query_pre_attn_scalar": width,
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": file.get(".attn_logit_softcapping", None),
        "final_logit_softcapping": file.get(".final_logit_softcapping", None),
    }


def _gemma2(file: File, config: Config) -> Config:
    return _named("gemma2", "Gemma2ForCausalLM") | _gemma(file, config, 2, 46)


def _two_ropes(file: File, full: Config) -> Config:
    sliding = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base_swa", 10000.0)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _gemma3(file: File, config: Config) -> Config:
    found = _named("gemma3_text", "Gemma3ForCausalLM") | _gemma(file, config, 6, 62)
    return found | _two_ropes(file, config["rope_parameters"])


def _gemma4(file: File, config: Config) -> Config:
    found = _named("gemma4_text", "Gemma4ForCausalLM") | _gemma(file, config, 6)
    full, sliding = map(found["layer_types"].index, ("full_attention", "sliding_attention"))
    kv_heads = _per_layer(file, ".attention.head_count_kv")
    # A frequency that is not used is divided by 1e30.
    share = float((file.tensors["rope_freqs.weight"].data < 1e10).mean())
    turning = config["rope_parameters"] | {
        "rope_type": "proportional",
        "partial_rotary_factor": share,
    }
    if experts := _experts(file, "num_experts", "moe_intermediate_size"):
        found |= experts | {
            "enable_moe_block": True,
            "top_k_experts": config["num_experts_per_tok"],
        }
    if (
        f"blk.{full}.attn_k.weight" in file.tensors
        and f"blk.{full}.attn_v.weight" not in file.tensors
    ):
        found |= {"attention_k_eq_v": True, "num_global_key_value_heads": kv_heads[full]}
    widths = _per_layer(file, ".feed_forward_length")
    return (found | _two_ropes(file, turning)) | {
        "head_dim": file.get(".attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads[sliding],
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.get(".embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
    }


def _phi2(file: File, config: Config) -> Config:
    found = _named("phi", "PhiForCausalLM") | _partly_rotary(file, config)
    return found | {"hidden_act": "gelu_new"}


def _phi3(file: File, config: Config) -> Config:
    found = _named("phi3", "Phi3ForCausalLM") | _partly_rotary(file, config)
    found |= _read(file, original_max_position_embeddings=".rope.scaling.original_context_length")
    return found | {"sliding_window": file.get(".attention.sliding_window", 0) or None}


def _phimoe(file: File, config: Config) -> Config:
    found = _phi3(file, config) | _named("phimoe", "PhiMoEForCausalLM")
    if scale := file.get(".rope.scaling.attn_factor", None):
        found["rope_parameters"] |= {"short_mscale": scale, "long_mscale": scale}
    return found | _experts(file, "num_local_experts", "intermediate_size") | {"lm_head_bias": True}


def _granite(file: File, config: Config) -> Config:
    found = {
        "attention_multiplier": file.get(".attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": file.get(".embedding_scale", 1.0),
        "residual_multiplier": file.get(".residual_scale", 1.0),
        "logits_scaling": file.get(".logit_scale", 1.0),
    } | _experts(file, "num_local_experts", "intermediate_size")
    is_hybrid = file.has("ssm_conv1d.weight")
    if not (is_hybrid or file.has("ffn_down_shexp.weight")):
        if "num_local_experts" in found:
            return found | _named("granitemoe", "GraniteMoeForCausalLM")
        return found | _named("granite", "GraniteForCausalLM")
    shared = file.shape(f"blk.0.ffn_down{'_shexp' * ('num_local_experts' in found)}.weight")[1]
    found["shared_intermediate_size"] = shared
    if not is_hybrid:
        return found | _named("granitemoeshared", "GraniteMoeSharedForCausalLM")
    is_mamba = (f"blk.{n}.ssm_a" in file.tensors for n in range(layer_count(file)))
    inner, heads = file.get(".ssm.inner_size"), file.get(".ssm.time_step_rank")
    return _named("granitemoehybrid", "GraniteMoeHybridForCausalLM") | {
        "num_local_experts": 0,
        **found,
        "layer_types": ["mamba" if mamba else "attention" for mamba in is_mamba],
        "position_embedding_type": "rope" if file.get(".rope.scaling.finetuned", True) else "nope",
        "mamba_expand": inner // config["hidden_size"],
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_d_state": file.get(".ssm.state_size"),
        "mamba_d_conv": file.get(".ssm.conv_kernel"),
        "mamba_n_groups": file.get(".ssm.group_count"),
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }


def _gpt_oss(file: File, config: Config) -> Config:
    found = _named("gpt_oss", "GptOssForCausalLM") | _sliding(file, 2) | {"swiglu_limit": 7.0}
    return found | _experts(file, "num_local_experts", "intermediate_size")


def _deepseek2(file: File, config: Config) -> Config:
    is_v3, groups = file.has("exp_probs_b.bias"), file.get(".expert_group_count", 1) or 1
    rotary = file.get(".rope.dimension_count")
    version = 3 if is_v3 else 2
    by_groups = "group_limited_greedy" if groups > 1 else "greedy"
    return _named(f"deepseek_v{version}", f"DeepseekV{version}ForCausalLM") | {
        **_experts(file, "n_routed_experts", "moe_intermediate_size"),
        "head_dim": rotary,
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": file.get(".attention.q_lora_rank", None) or None,
        "kv_lora_rank": file.get(".attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": file.get(".attention.key_length_mla", config["head_dim"]) - rotary,
        "v_head_dim": file.get(".attention.value_length_mla", file.get(".attention.value_length")),
        "first_k_dense_replace": file.get(".leading_dense_block_count", 0),
        "n_shared_experts": file.get(".expert_shared_count", 0),
        "routed_scaling_factor": file.get(".expert_weights_scale", 1.0),
        "norm_topk_prob": file.get(".expert_weights_norm", False),
        "n_group": groups,
        "topk_group": file.get(".expert_group_used_count", 1) or 1,
        "scoring_func": "sigmoid" if is_v3 else "softmax",
        "topk_method": "noaux_tc" if is_v3 else by_groups,
        "num_nextn_predict_layers": 0,
    }


def _bert(file: File, config: Config) -> Config:
    del config["rope_parameters"]
    positions = file.shape("position_embd.weight")[0]
    types = file.tensors["token_types.weight"].n_elements // config["hidden_size"]
    found = {"max_position_embeddings": positions, "type_vocab_size": types, "hidden_act": "gelu"}
    return _named("bert", "BertModel") | found


# What each architecture adds to the settings that all of them have.
ARCHITECTURES: dict[str, Callable[[File, Config], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    **dict.fromkeys(("qwen2", "qwen2vl"), _qwen("qwen2", "Qwen2ForCausalLM")),
    "qwen2moe": _qwen("qwen2_moe", "Qwen2MoeForCausalLM"),
    **dict.fromkeys(("qwen3", "qwen3vl"), _qwen("qwen3", "Qwen3ForCausalLM")),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen("qwen3_moe", "Qwen3MoeForCausalLM")),
    "qwen3next": _qwen("qwen3_next", "Qwen3NextForCausalLM"),
    "qwen35": _qwen("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen35moe": _qwen("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi2": _phi2,
    "phi3": _phi3,
    "phimoe": _phimoe,
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _granite),
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek2,
    "bert": _bert,
}


def text_config(file: File) -> Config:
    if file.architecture == "clip":
        refuse_file(
            file.path, "it is only a vision tower", "Serve the model's file that is beside it"
        )
    if file.architecture not in ARCHITECTURES:
        cause = f"its architecture, {file.architecture}, is not one of {', '.join(ARCHITECTURES)}"
        refuse_file(file.path, cause, "Use the original checkpoint")
    config = _common(file)
    own = ARCHITECTURES[file.architecture](file, config)
    return config | own
