from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "embedding_dtype",
    summary="Runs a float32 BERT embedder in bfloat16 where the processor multiplies that fastest.",
    reason="Under `--dtype auto`, vLLM gives a pooling model float16, whichever type the platform "
    "prefers. With AVX-512 BF16 that halves the rate of its matrix products.",
    retire_when="vLLM asks the platform which type a pooling model should have.",
)


@hijack.wraps(
    "vllm.config.model:_get_and_verify_dtype",
    signature="(model_id, config, dtype, *, is_pooling_model, revision=..., config_format=...)",
)
def get_dtype(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
    from hw_plugin import embedding_dtype

    model, config, asked = args
    return wrapped(model, config, embedding_dtype.choose(*args, **kwargs) or asked, **kwargs)
