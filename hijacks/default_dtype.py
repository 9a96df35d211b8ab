from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "default_dtype",
    summary="Runs a float32 checkpoint with float32 activations and float16 weights, under "
    "`--dtype auto`.",
    reason="vLLM has one type for both. float16 overflows on some checkpoints, and is what it "
    "gives every pooling model. float32 doubles the bytes that each step reads.",
    retire_when="vLLM lets a platform choose the types of weights and activations separately.",
)


@hijack.wraps(
    "vllm.config.model:_get_and_verify_dtype",
    signature="(model_id, config, dtype, *, is_pooling_model, revision=..., config_format=...)",
)
def get_dtype(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
    from hw_plugin import default_dtype

    return default_dtype.resolve(wrapped(*args, **kwargs), *args, **kwargs)


@hijack.wraps("vllm.engine.arg_utils:EngineArgs.create_model_config", signature="(self)")
def create_model_config(wrapped: Any, arguments: Any, args: Any, kwargs: Any) -> Any:
    from hw_plugin import default_dtype

    model = wrapped()
    default_dtype.follow_kv_cache_dtype(model, arguments.kv_cache_dtype)
    return model
