"""Every generation of Gemma."""

from statistics import NormalDist

from hw_plugin.quantization.gguf.configs.common import (
    Config,
    expert_sizes,
    layer_count,
    named,
    per_layer,
    sliding_layers,
    two_ropes,
)
from hw_plugin.quantization.gguf.container import File


def _gemma(file: File, config: Config, layers_of_27b: int = 0, cap: float = 0) -> Config:
    is_27b = layer_count(file) == layers_of_27b
    width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {
        "query_pre_attn_scalar": width,
        "hidden_activation": "gelu_pytorch_tanh",
        "final_logit_softcapping": file.get(".final_logit_softcapping", cap) or None,
    }


def gemma(file: File, config: Config) -> Config:
    return named("gemma", "GemmaForCausalLM") | {"hidden_act": "gelu_pytorch_tanh"}


def gemma2(file: File, config: Config) -> Config:
    found = named("gemma2", "Gemma2ForCausalLM") | _gemma(file, config, 46, cap=30.0)
    cap = file.get(".attn_logit_softcapping", 50.0)
    return found | sliding_layers(file, 2, 4096) | {"attn_logit_softcapping": cap}


def gemma3(file: File, config: Config) -> Config:
    found = named("gemma3_text", "Gemma3ForCausalLM") | _gemma(file, config, 62)
    return found | sliding_layers(file, 6) | two_ropes(file, config["rope_parameters"])


def gemma3n(file: File, config: Config) -> Config:
    found = named("gemma3n_text", "Gemma3nForCausalLM") | _gemma(file, config, cap=30.0)
    count, (rows, width) = layer_count(file), file.shape("per_layer_token_embd.weight")
    # The file has how many standard deviations above the mean an activation must be.
    sparsity = map(NormalDist().cdf, file.get(".activation_sparsity_scale"))
    return (found | sliding_layers(file, 5) | two_ropes(file, config["rope_parameters"])) | {
        "intermediate_size": per_layer(file, ".feed_forward_length"),
        "activation_sparsity_pattern": [round(share, 6) for share in sparsity],
        "altup_active_idx": file.get(".altup.active_idx", 0),
        "altup_correct_scale": file.get(".altup.correct_scale", True),
        "altup_num_inputs": file.get(".altup.num_inputs", 4),
        "laurel_rank": file.shape("blk.0.laurel_l.weight")[0],
        "num_kv_shared_layers": int(file.get(".attention.shared_kv_layers", max(count - 20, 0))),
        "hidden_size_per_layer_input": file.get(
            ".embedding_length_per_layer_input", width // count
        ),
        "vocab_size_per_layer_input": rows,
    }


def gemma4(file: File, config: Config) -> Config:
    found = named("gemma4_text", "Gemma4ForCausalLM") | _gemma(file, config, cap=30.0)
    found |= sliding_layers(file, 6)
    full, sliding = map(found["layer_types"].index, ("full_attention", "sliding_attention"))
    kv_heads = per_layer(file, ".attention.head_count_kv")
    # A frequency that is not used is divided by 1e30.
    share = float((file.tensors["rope_freqs.weight"].data < 1e10).mean())
    turning = config["rope_parameters"] | {
        "rope_type": "proportional",
        "partial_rotary_factor": share,
    }
    if experts := expert_sizes(file, "num_experts", "moe_intermediate_size"):
        found |= experts | {
            "enable_moe_block": True,
            "top_k_experts": config["num_experts_per_tok"],
        }
    if (
        f"blk.{full}.attn_k.weight" in file.tensors
        and f"blk.{full}.attn_v.weight" not in file.tensors
    ):
        found |= {"attention_k_eq_v": True, "num_global_key_value_heads": kv_heads[full]}
    widths = per_layer(file, ".feed_forward_length")
    return (found | two_ropes(file, turning)) | {
        "head_dim": file.get(".attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads[sliding],
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.get(".embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
    }
