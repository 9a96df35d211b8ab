"""Stand-ins for models that are too large to load: a few of their layers, with random weights."""

import json
from pathlib import Path
from typing import Any

LAYERS = 8

# These have 256 experts, which would not fit. A token still reads as many as it does there.
_SPARSE = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 2048,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}

# The sizes in each model's published config.json.
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 32,
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "glm-5": _SPARSE
    | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 78,
        "vocab_size": 154880,
        "hidden_size": 6144,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
    },
    "deepseek-v3.2": _SPARSE
    | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "num_hidden_layers": 61,
        "vocab_size": 129280,
        "hidden_size": 7168,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_n_heads": 64,
    },
}


def engine_options(name: str, folder: Path) -> dict[str, Any]:
    """Writes the stand-in's configuration in `folder`, and gives the options that load it."""
    whole = SHAPES[name]
    # The vocabulary shrinks with the layers, so that the LM head keeps its share of a step.
    vocabulary = whole["vocab_size"] * LAYERS // whole["num_hidden_layers"]
    config = whole | {"num_hidden_layers": LAYERS, "vocab_size": vocabulary}
    config |= {"max_position_embeddings": 65536, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    return {"load_format": "dummy", "skip_tokenizer_init": True}
