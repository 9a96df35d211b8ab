from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig
    from vllm.config import ModelConfig

hijack = Hijack(
    "default_dtype",
    summary="Chooses the types that `auto` stands for. A float32 checkpoint gets float32 "
    "activations and float16 weights, or bfloat16 if it is a BERT embedder and that is faster. "
    "The KV cache gets the model's own type.",
    reason="vLLM has one type for weights and activations. float16 overflows on some checkpoints, "
    "and is what it gives every pooling model. It turns the 8-bit cache on for a ModelOpt "
    "checkpoint that was calibrated for one.",
    retire_when="vLLM lets a platform choose the types of weights, activations and cache.",
)


@hijack.around(
    "vllm.config.model:_get_and_verify_dtype",
    signature="(model_id, config, dtype, *, is_pooling_model, revision=..., config_format=...)",
)
def get_dtype(
    proceed: Proceed,
    *,
    model_id: str,
    config: PretrainedConfig,
    dtype: str | torch.dtype,
    is_pooling_model: bool,
    revision: str | None,
    config_format: str,
) -> object:
    from hw_plugin.startup import dtypes

    if str(dtype).lower() == "auto" and dtypes.is_float32(
        config, model_id, revision, config_format
    ):
        return dtypes.of_float32(config, is_pooling_model, proceed)
    return proceed()


@hijack.around(
    "vllm.engine.arg_utils:resolve_kv_cache_dtype_string",
    signature="(kv_cache_dtype, model_config)",
)
def resolve_cache_dtype(_: Proceed, *, kv_cache_dtype: str, model_config: ModelConfig) -> str:
    from hw_plugin.startup import dtypes

    dtypes.follow_kv_cache(model_config, kv_cache_dtype)
    return kv_cache_dtype
