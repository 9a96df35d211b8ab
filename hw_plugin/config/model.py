"""What a configuration says about its model's types and state."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig, VllmConfig

# Set on the checkpoint's configuration, because that travels to the workers.
FLOAT16_WEIGHTS = "hw_plugin_float16_weights"
# These values of --kv-cache-dtype all give the format in kernels/simd/attention/quantized_kv.h:
# int8, with a trailer of scales for each token of a head. A CPU multiplies that, and not fp8.
EIGHT_BITS = "int8_per_token_head", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head"
TRAILER_BYTES = 20


def dtype_of(model: ModelConfig) -> torch.dtype:
    """Returns `model.dtype` as a torch.dtype. vLLM has resolved the flag's text by now."""
    return cast("torch.dtype", model.dtype)


def fill_in(text: object, settings: dict[str, object]) -> None:
    """Gives a checkpoint's configuration those of these settings that it lacks."""
    for name, value in settings.items():
        if not hasattr(text, name):
            setattr(text, name, value)


def halves_weights(model: ModelConfig) -> bool:
    """Whether a model that computes in float32 holds its weights in float16."""
    return getattr(model.hf_config, FLOAT16_WEIGHTS, False)


def has_eight_bits(config: VllmConfig) -> bool:
    return config.cache_config.cache_dtype in EIGHT_BITS


def has_own_clocks(config: VllmConfig) -> bool:
    """Whether each rank has its own scheduler, so that no choice may depend on a timing."""
    return config.parallel_config.distributed_executor_backend == "external_launcher"


def is_recurrent(model: ModelConfig | None) -> bool:
    return bool(model and (model.is_hybrid or model.is_attention_free))


def chosen_key_count(model: ModelConfig | None) -> int:
    """Returns how many keys a token sees in DeepSeek V3.2's sparse attention, or else 0."""
    text = model.hf_text_config if model else None
    is_sparse = text and text.model_type in ("deepseek_v32", "glm_moe_dsa", "deepseek_mtp")
    return getattr(text, "index_topk", 0) if is_sparse else 0


def is_encoder(model: ModelConfig) -> bool:
    """Whether it is a pooling model with bidirectional attention."""
    return model.runner_type == "pooling" and model.attn_type == "encoder_only"
