"""The model families. A row here gives a family all of test_families.py, and through the tests that
pass, its row in docs/support.md.

A row is the name, the kind, and what its configuration needs beside the sizes in tiny.py. The name
is transformers' model type, with a suffix after a hyphen for a second form of it.
"""

from typing import NamedTuple


class Family(NamedTuple):
    kind: str
    config: dict
    # `make test` runs it, and `make test-full` also runs it quantized and on two ranks.
    stands_for_kind: bool = False


def rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


GROUPED = {"num_key_value_heads": 2}
HEADS = GROUPED | {"head_dim": 16}
WINDOW = HEADS | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = GROUPED | {"num_experts_per_tok": 2}
NARROW = ROUTED | {"num_experts": 6, "moe_intermediate_size": 24}
SHARED = NARROW | {"shared_expert_intermediate_size": 40}
# Four groups of experts, of which two are kept.
GROUPS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 1,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 1,
}
DELTA = HEADS | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA2 = GROUPED | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 32}
CONV = GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
}
LATENT = GROUPS | {
    "num_key_value_heads": 6,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
# Enough heads that no two keys tie at a score of zero, where transformers' choice is arbitrary.
INDEXED = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 100}
YARN = rope(
    "yarn", factor=4.0, original_max_position_embeddings=100, mscale=1.0, mscale_all_dim=1.0
)
GEMMA4 = WINDOW | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
MROPE = rope(mrope_section=[4, 2, 2], mrope_interleaved=True, partial_rotary_factor=1.0)
MROPE_OF_HALF = rope(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.5)

FAMILIES = {
    "llama": Family("dense", GROUPED, True),
    "qwen2": Family("dense", GROUPED),  # Biases.
    "qwen3": Family("dense", GROUPED | {"head_dim": 20}),  # Norms on each head.
    "mistral": Family("dense", GROUPED | {"sliding_window": 24}),
    # Soft caps, and a sliding and a full layer in two KV groups.
    "gemma2": Family("dense", WINDOW | {"attn_logit_softcapping": 1.0}),
    "bloom": Family("dense", {}),  # ALiBi.
    "gpt_neox": Family("dense", {"rotary_pct": 0.5}),  # Partial rotary, and parallel blocks.
    "cohere": Family("dense", GROUPED),  # Interleaved rotary, and a norm in plain torch.
    # vLLM's window is one token longer than transformers', so here it holds the whole text.
    "cohere2": Family("dense", WINDOW | {"head_dim": 12, "sliding_window": 399}),
    "phi": Family("dense", GROUPED),
    "ernie4_5": Family("dense", HEADS),
    "apertus": Family("dense", GROUPED | rope()),  # The activation xIELU.
    "gemma3_text": Family("dense", WINDOW),
    # Two head sizes, embeddings for each layer, and layers that share KV.
    "gemma4_text": Family(
        "dense",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}
        | {"vocab_size_per_layer_input": 251},
    ),
    "seed_oss": Family("dense", HEADS),
    "exaone4": Family("dense", WINDOW),
    "granitemoe": Family("experts", ROUTED | {"num_local_experts": 6}),
    "mixtral": Family("experts", ROUTED | {"num_local_experts": 4}),
    "qwen2_moe": Family("experts", SHARED),  # Weights that are not renormalised.
    "qwen3_moe": Family("experts", NARROW | {"norm_topk_prob": True}),
    # Biases, a clamped activation, and attention sinks.
    "gpt_oss": Family("experts", WINDOW | ROUTED | {"num_local_experts": 6}, True),
    "glm4_moe": Family("experts", HEADS | GROUPS | {"use_qk_norm": True}),
    "ernie4_5_moe": Family(
        "experts", GROUPED | {"moe_k": 2, "moe_num_experts": 6, "moe_intermediate_size": 24}
    ),
    "minimax_m2": Family("experts", HEADS | ROUTED | {"num_local_experts": 6}),
    "exaone_moe": Family("experts", WINDOW | NARROW),
    "afmoe": Family("experts", WINDOW | NARROW | {"mup_enabled": True, "route_scale": 1.5}),
    "hy_v3": Family("experts", HEADS | NARROW),
    # Each kind of layer has its own heads and its own rotary share.
    "laguna": Family("experts", WINDOW | SHARED | {"num_attention_heads_per_layer": [8, 6]}),
    # Keys are wider than values.
    "mimo_v2_flash": Family(
        "experts",
        WINDOW | GROUPS | {"head_dim": 24, "v_head_dim": 16, "num_key_value_heads": 1},
    ),
    # Weights on the input, chunked local attention, and queries that are scaled by position.
    "llama4_text": Family(
        "own routing",
        HEADS
        | {"num_local_experts": 4, "intermediate_size_mlp": 64, "no_rope_layer_interval": 2}
        | {"attention_chunk_size": 64, "floor_scale": 32},
        True,
    ),
    "phimoe": Family(
        "own routing",
        ROUTED | {"num_local_experts": 6, "attention_bias": True, "lm_head_bias": True},
    ),
    "gemma4_text-moe": Family(
        "own routing",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 24, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "deepseek_v2": Family(
        "latent attention",
        LATENT | YARN | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": Family(
        "latent attention",
        LATENT | YARN,
        True,
    ),
    "glm4_moe_lite": Family(
        "latent attention", LATENT | {"n_group": 1, "topk_group": 1, "v_head_dim": 24}
    ),
    "deepseek_v32": Family("sparse attention", LATENT | YARN | INDEXED),
    # Its last layer has no indexer, and uses the choice of the one before.
    "glm_moe_dsa": Family(
        "sparse attention",
        LATENT | INDEXED | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]},
        True,
    ),
    # The next layer's convolution magnifies a tipped router, so the last expert chosen weighs less.
    "qwen3_next": Family("gated delta net", DELTA | SHARED | {"num_experts_per_tok": 4}),
    "olmo_hybrid": Family("gated delta net", DELTA | {"head_dim": 12}),  # Its beta reaches 2.
    "qwen3_5_text": Family("gated delta net", DELTA | MROPE_OF_HALF, True),
    "qwen3_5_moe_text": Family("gated delta net", DELTA | SHARED | MROPE_OF_HALF),
    "granitemoehybrid": Family(
        "Mamba-2",
        MAMBA2
        | ROUTED
        | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]}
        | {"num_local_experts": 6, "shared_intermediate_size": 64, "attention_multiplier": 0.3},
        True,
    ),
    # Groups of heads, and experts with no gate.
    "nemotron_h": Family(
        "Mamba-2",
        HEADS
        | {
            "num_hidden_layers": 5,
            "layers_block_type": ["mamba", "moe", "attention", "mamba", "mlp"],
        }
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 8}
        | {"n_routed_experts": 6, "moe_intermediate_size": 24, "chunk_size": 32}
        | {"moe_shared_expert_intermediate_size": 40, "routed_scaling_factor": 1.5},
    ),
    # Attention and Mamba side by side in each layer.
    "falcon_h1": Family(
        "Mamba-2", MAMBA2 | {"mamba_d_ssm": 64, "ssm_multipliers": [0.9, 1.1, 0.8, 1.2, 0.7]}
    ),
    "mamba2": Family(
        "Mamba-2",
        {
            "intermediate_size": 144,
            "num_heads": 4,
            "head_dim": 36,
            "state_size": 8,
            "n_groups": 1,
            "chunk_size": 32,
        },
    ),
    "jamba": Family(
        "Mamba-1",
        ROUTED
        | {"num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 1}
        | {"num_experts": 4, "mamba_d_state": 8, "mamba_dt_rank": 8},
        True,
    ),
    "lfm2": Family("short convolution", CONV | {"block_multiple_of": 64}, True),
    "lfm2_moe": Family("short convolution", CONV | NARROW | {"num_dense_layers": 1}),
    # These are the configurations of their text models. tiny_media.py adds the towers.
    "gemma3": Family("vision", WINDOW, True),
    "gemma4": Family("vision", GEMMA4 | {"use_bidirectional_attention": "vision"}),
    "qwen2_5_vl": Family("vision", GROUPED | rope(mrope_section=[4, 2, 2])),
    "qwen3_vl": Family("vision", HEADS | MROPE),
    "qwen3_5": Family("vision", DELTA | MROPE_OF_HALF),
}
