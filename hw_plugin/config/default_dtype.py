"""How a float32 checkpoint runs under `--dtype auto`: float32 activations, float16 weights.

Activations in float16 overflow at 65,504, which such a checkpoint was never trained to avoid.
Weights are known in advance, and they are what a step spends its time reading.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import torch
from transformers import PretrainedConfig

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# Set on the checkpoint's configuration, because that travels to the workers.
_MARK = "hw_plugin_float16_weights"


def resolve(
    chosen: torch.dtype, stored: torch.dtype, config: PretrainedConfig, asked: str | torch.dtype
) -> torch.dtype:
    """`chosen` is vLLM's answer to what the user `asked`, for a checkpoint of the type `stored`."""
    if str(asked).lower() != "auto" or chosen == torch.bfloat16 or stored != torch.float32:
        return chosen
    # A GGUF file's weights keep their exact values.
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") != "hw_gguf":
        setattr(config, _MARK, True)
    return torch.float32


def follow_kv_cache_dtype(model: ModelConfig, cache_dtype: str) -> None:
    """vLLM gives the cache the activations' type, so a float16 cache asks for float16 in both."""
    if halves_weights(model) and cache_dtype == "float16":
        model.dtype = torch.float16
        delattr(model.hf_config, _MARK)


def dtype_of(model_config: ModelConfig) -> torch.dtype:
    """vLLM's annotation also allows the flag's text, which it has resolved by the time we ask."""
    return cast(torch.dtype, model_config.dtype)


def halves_weights(model_config: ModelConfig) -> bool:
    return getattr(model_config.hf_config, _MARK, False)
