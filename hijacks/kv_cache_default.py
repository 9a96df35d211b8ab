from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "kv_cache_default",
    summary="Keeps the KV cache in the model's own type unless `--kv-cache-dtype` asks for 8 bits.",
    reason="vLLM turns the 8-bit cache on for a ModelOpt checkpoint that was calibrated for one.",
    retire_when="vLLM asks the platform before it follows a checkpoint's type of KV cache.",
)


@hijack.around(
    "vllm.engine.arg_utils:resolve_kv_cache_dtype_string",
    signature="(kv_cache_dtype, model_config)",
)
def resolve(proceed: Proceed, *, kv_cache_dtype: str) -> str:
    return kv_cache_dtype
