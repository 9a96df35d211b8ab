"""Tiny models with random weights, one for each thing that an architecture can do differently."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm import envs
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

from tests.engine.parity import engine

LENGTH = 160
OPTIONS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": LENGTH,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 1 << 23,
}
_SIZES = {
    "vocab_size": 251,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": LENGTH,
    # Large enough that attention is sharp, and a mistake shows in the logits.
    "initializer_range": 0.12,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GROUPED = {"num_key_value_heads": 2}
FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,  # Biases.
    "qwen3": _GROUPED | {"head_dim": 20},  # Norms on each head.
    "mistral": _GROUPED | {"sliding_window": 24},
    # Soft caps, and a sliding and a full layer in two KV groups.
    "gemma2": _GROUPED | {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 1.0},
    "bloom": {},  # ALiBi.
    "gpt_neox": {"rotary_pct": 0.5},  # Partial rotary embedding, and parallel blocks.
    "cohere": _GROUPED,  # Interleaved rotary embedding, and a norm in plain torch.
}
_ROUTED = _GROUPED | {"num_experts_per_tok": 2}
_NARROW = _ROUTED | {"num_experts": 6, "moe_intermediate_size": 24}
MIXTURES = {
    "granitemoe": _ROUTED | {"num_local_experts": 6},
    "mixtral": _ROUTED | {"num_local_experts": 4},
    # A shared expert, and weights that are not renormalised.
    "qwen2_moe": _NARROW | {"shared_expert_intermediate_size": 40},
    "qwen3_moe": _NARROW | {"norm_topk_prob": True},
}
# Sizes that two ranks can split into groups of 64.
WHOLE_GROUPS = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "initializer_range": 0.08,
}


def save(folder, family, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, **_SIZES | (FAMILIES | MIXTURES).get(family, {}) | changes
    )
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # Norms start at 1 and biases at 0, which would hide a lot.
                parameter += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return folder


def start(folder, **options):
    return engine(folder, **OPTIONS | options)


def forget_in_process_engine(threads):
    """Such an engine leaves settings in this process that engines forked later would inherit."""
    envs.disable_envs_cache()
    destroy_model_parallel()
    destroy_distributed_environment()
    torch.set_num_threads(threads)
