"""Mixtures of experts."""

from hw_plugin.quantization.gguf.configs import dense, keys
from hw_plugin.quantization.gguf.configs.common import (
    Config,
    expert_sizes,
    layer_count,
    named,
    partly_rotary,
    routing,
    sliding_layers,
)
from hw_plugin.quantization.gguf.container import File


def phimoe(file: File, config: Config) -> Config:
    found = dense.phi3(file, config) | named("phimoe", "PhiMoEForCausalLM")
    return (
        found
        | expert_sizes(file, "num_local_experts", "intermediate_size")
        | {"lm_head_bias": file.has("output.bias")}
    )


def gpt_oss(file: File, config: Config) -> Config:
    found = named("gpt_oss", "GptOssForCausalLM") | sliding_layers(file, 2) | {"swiglu_limit": 7.0}
    return found | expert_sizes(file, "num_local_experts", "intermediate_size")


def deepseek2(file: File, config: Config) -> Config:
    # Files of GLM-4.7-Flash name no scoring, and only models that use the sigmoid have this bias.
    is_v3, rotary = file.has("exp_probs_b.bias"), file.get(".rope.dimension_count")
    found = routing(file, "sigmoid" if is_v3 else "softmax")
    version = 3 if is_v3 else 2
    by_groups = "group_limited_greedy" if found["n_group"] > 1 else "greedy"
    if beta := file.get(".attention.temperature_scale", 0):
        context = file.get(".attention.temperature_length")
        found["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": context}
    return (found | named(f"deepseek_v{version}", f"DeepseekV{version}ForCausalLM")) | {
        "head_dim": rotary,
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": file.get(".attention.q_lora_rank", None) or None,
        "kv_lora_rank": file.get(".attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": file.get(".attention.key_length_mla", config["head_dim"]) - rotary,
        "v_head_dim": file.get(".attention.value_length_mla", file.get(".attention.value_length")),
        "topk_method": "noaux_tc" if is_v3 else by_groups,
    }


def glm4_moe(file: File, config: Config) -> Config:
    keys.expect(file, ".expert_gating_func", 0, 2)
    found = dense.glm4(file, config) | named("glm4_moe", "Glm4MoeForCausalLM")
    return found | routing(file, "sigmoid") | {"use_qk_norm": file.has("attn_q_norm.weight")}


def minimax(file: File, config: Config) -> Config:
    keys.expect(file, ".expert_gating_func", 2)
    found = named("minimax_m2", "MiniMaxM2ForCausalLM") | partly_rotary(file, config)
    return found | expert_sizes(file, "num_local_experts", "intermediate_size")


def ernie_moe(file: File, config: Config) -> Config:
    found = dense.ernie(file, config) | named("ernie4_5_moe", "Ernie4_5_MoeForCausalLM")
    found |= expert_sizes(file, "moe_num_experts", "moe_intermediate_size")
    shared = file.first("ffn_down_shexp.weight")
    return found | {
        "moe_k": config["num_experts_per_tok"],
        "moe_num_shared_experts": shared[1] // found["moe_intermediate_size"] if shared else 0,
        "moe_layer_start_index": file.get(".leading_dense_block_count", 0),
        "moe_layer_end_index": layer_count(file) - 1,
        "moe_layer_interval": file.get(".interleave_moe_layer_step"),
    }


def olmoe(file: File, config: Config) -> Config:
    found = named("olmoe", "OlmoeForCausalLM") | {"norm_topk_prob": False}
    return found | expert_sizes(file, "num_experts", "intermediate_size")


def llama4(file: File, config: Config) -> Config:
    """No key says most of this. A window of 0 marks a model with plain rotary attention."""
    count, is_chunked = layer_count(file), file.get(".attention.sliding_window", None) != 0
    turns = [not is_chunked or (n + 1) % 4 > 0 for n in range(count)]
    sizes = expert_sizes(file, "num_local_experts", "intermediate_size")
    return (named("llama4_text", "Llama4ForCausalLM") | {"num_local_experts": 0} | sizes) | {
        "intermediate_size_mlp": config["intermediate_size"],
        "interleave_moe_layer_step": file.get(".interleave_moe_layer_step"),
        "no_rope_layers": [*map(int, file.get(".attention.rope_pattern", turns))],
        "attention_chunk_size": file.get(".attention.chunk_size", 8192) if is_chunked else None,
        "use_qk_norm": file.get(".use_qk_norm", sizes.get("num_local_experts") != 128),
        "attn_temperature_tuning": is_chunked,
    }
