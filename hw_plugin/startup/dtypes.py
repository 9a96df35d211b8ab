"""The types in which a float32 checkpoint runs under `--dtype auto`.

Activations stay in float32, since float16 overflows at 65,504, which such a checkpoint was never
trained to avoid. Weights are known in advance and are what a step spends its time reading, so they
are held in float16.
"""

from collections.abc import Callable

import torch
from transformers import PretrainedConfig
from vllm.config import ModelConfig
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

from hw_plugin.config.model import FLOAT16_WEIGHTS, halves_weights
from hw_plugin.formats import GGUF
from hw_plugin.native import isas, library


def is_float32(config: PretrainedConfig, model: str, revision: str | None, format: str) -> bool:
    stored = ModelArchConfigConvertorBase.get_torch_dtype(config, model, revision, format)
    return stored == torch.float32


def of_float32(
    config: PretrainedConfig, is_pooling_model: bool, vllms: Callable[..., torch.dtype]
) -> torch.dtype:
    """Returns the dtype to run in. `vllms` returns vLLM's choice, or checks a given `dtype`."""
    # Its embeddings are known to bear the rounding. A head's scores, or GPT-2, bear it less well.
    is_bert = is_pooling_model and config.architectures == ["BertModel"]
    if is_bert and library.chosen_isa() in isas.FAST_BFLOAT16:
        return vllms(dtype=torch.bfloat16)
    if vllms() == torch.bfloat16:
        return torch.bfloat16
    # A GGUF file's weights keep their exact values.
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") != GGUF:
        setattr(config, FLOAT16_WEIGHTS, True)
    return torch.float32


def follow_kv_cache(model: ModelConfig, cache_dtype: str) -> None:
    """Switches activations to float16 for a float16 cache, since vLLM has one type for both."""
    if halves_weights(model) and cache_dtype == "float16":
        model.dtype = torch.float16
        delattr(model.hf_config, FLOAT16_WEIGHTS)
