"""How a float32 checkpoint runs under `--dtype auto`: float32 activations, float16 weights.

Activations in float16 overflow at 65,504, which such a checkpoint was never trained to avoid.
Weights are known in advance, and they are what a step spends its time reading.
"""

from typing import Any

import torch
from transformers import PretrainedConfig
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

# Set on the checkpoint's configuration, because that travels to the workers.
_MARK = "hw_plugin_float16_weights"


def resolve(
    chosen: torch.dtype,
    model: str,
    config: PretrainedConfig,
    asked: Any,
    *,
    is_pooling_model: bool,
    **source: Any,
) -> torch.dtype:
    """`chosen` is vLLM's answer to the remaining arguments."""
    if str(asked).lower() != "auto" or chosen == torch.bfloat16:
        return chosen
    if ModelArchConfigConvertorBase.get_torch_dtype(config, model, **source) != torch.float32:
        return chosen
    if getattr(config, "quantization_config", None):
        return torch.float16  # vLLM runs published quantized formats only in 16-bit types.
    setattr(config, _MARK, True)
    return torch.float32


def follow_kv_cache_dtype(model: Any, cache_dtype: str) -> None:
    """vLLM gives the cache the activations' type, so a float16 cache asks for float16 in both."""
    if halves_weights(model) and cache_dtype == "float16":
        model.dtype = torch.float16
        delattr(model.hf_config, _MARK)


def halves_weights(model_config: Any) -> bool:
    return getattr(model_config.hf_config, _MARK, False)
