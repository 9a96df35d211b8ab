from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig
    from vllm.engine.arg_utils import EngineArgs

hijack = Hijack(
    "default_dtype",
    summary="Runs a float32 checkpoint with float32 activations and float16 weights, under "
    "`--dtype auto`.",
    reason="vLLM has one type for both. float16 overflows on some checkpoints, and is what it "
    "gives every pooling model. float32 doubles the bytes that each step reads.",
    retire_when="vLLM lets a platform choose the types of weights and activations separately.",
)


@hijack.around(_clients.DTYPE, signature=_clients.DTYPE_SIGNATURE)
def get_dtype(
    proceed: Proceed,
    *,
    model_id: str,
    config: PretrainedConfig,
    dtype: str | torch.dtype,
    revision: str | None,
    config_format: str,
) -> object:
    from hw_plugin.config import default_dtype

    stored = _clients.stored_dtype(model_id, config, revision, config_format)
    return default_dtype.resolve(proceed(), stored, config, dtype)


@hijack.around("vllm.engine.arg_utils:EngineArgs.create_model_config", signature="(self)")
def create_model_config(proceed: Proceed, arguments: EngineArgs) -> object:
    from hw_plugin.config import default_dtype

    model = proceed()
    default_dtype.follow_kv_cache_dtype(model, arguments.kv_cache_dtype)
    return model
