from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "request_checks",
    summary="Refuses with 400 or 413, before any work is done, a request that is too large or "
    "that the engine could not take.",
    reason="vLLM parses and tokenizes bodies of any size, checks token ids against the tokenizer "
    "and not the model, and finds that a value cannot be serialized after it has queued it.",
    retire_when="vLLM limits bodies and prompts, and gives validate_request its configuration.",
)

_PROCESSOR = "vllm.v1.engine.input_processor:InputProcessor"


@hijack.wraps(
    "vllm.entrypoints.serve.middleware.register:init_entrypoints_middleware",
    signature="(args, app, supported_tasks)",
)
def init_entrypoints_middleware(wrapped: Any, _: None, args: Any, kwargs: Any) -> None:
    from hw_plugin.body_limits import BodyLimitsMiddleware

    # Added first, so it runs last: after the API key is checked.
    (kwargs.get("app") or args[1]).add_middleware(BodyLimitsMiddleware)
    wrapped(*args, **kwargs)


@hijack.wraps(
    "vllm.renderers.params:TokenizeParams._text_len_check", signature="(self, tokenizer, text)"
)
def check_text_length(wrapped: Any, params: Any, args: Any, kwargs: Any) -> str:
    from hw_plugin import request_checks

    # Only what vLLM has not refused or cut down already.
    text = wrapped(*args, **kwargs)
    request_checks.check_prompt_text(text, params.max_total_tokens)
    return text


@hijack.wraps(f"{_PROCESSOR}._validate_params", signature="(self, params, supported_tasks)")
def validate_params(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    from hw_plugin import request_checks

    request_checks.check_grammar(args[0])
    return wrapped(*args, **kwargs)


@hijack.wraps(
    f"{_PROCESSOR}.process_inputs",
    signature="(self, request_id, prompt, params, supported_tasks, arrival_time=..., "
    "lora_request=..., tokenization_kwargs=..., trace_headers=..., priority=..., "
    "data_parallel_rank=..., resumable=..., session_id=..., kv_hints=...)",
)
def process_inputs(wrapped: Any, processor: Any, args: Any, kwargs: Any) -> Any:
    from hw_plugin import request_checks

    request = wrapped(*args, **kwargs)
    request_checks.check_processed(request, processor.vllm_config)
    return request


@hijack.wraps("vllm.multimodal.cache.factories:_get_cache_type", signature="(vllm_config)")
def get_cache_type(wrapped: Any, _: None, args: Any, kwargs: Any) -> str | None:
    # With "lru" the API server sends an image once, and takes the engine to have it from then on.
    # If that first request is refused, the next one with the same image gets a 500.
    kind = wrapped(*args, **kwargs)
    return "processor_only" if kind == "lru" else kind


# The last step before a request is queued, in the asynchronous engine and in the offline one.
@hijack.wraps(f"{_PROCESSOR}.assign_request_id", signature="(request)")
def assign_request_id(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin import request_checks

    request_checks.check_travels(*args, **kwargs)
    wrapped(*args, **kwargs)


@hijack.wraps(
    "vllm.v1.engine.async_llm:AsyncLLM.scale_elastic_ep",
    signature="async (self, new_data_parallel_size, drain_timeout=...)",
)
async def scale_elastic_ep(wrapped: Any, llm: Any, args: Any, kwargs: Any) -> None:
    # vLLM would replace its metrics, and only then fail with 500.
    size = args[0] if args else kwargs["new_data_parallel_size"]
    parallel = llm.vllm_config.parallel_config
    if not parallel.enable_elastic_ep and size != parallel.data_parallel_size:
        raise ValueError("This server cannot scale: it was not started with --enable-elastic-ep.")
    await wrapped(*args, **kwargs)


@hijack.wraps(
    "vllm.v1.engine.async_llm:AsyncLLM.notify_kv_transfer_request_rejected",
    signature="async (self, request_id, kv_transfer_params, *, data_parallel_rank=...)",
)
async def notify_rejected(wrapped: Any, llm: Any, args: Any, kwargs: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    from hw_plugin import request_checks

    # vLLM passes a refused request's parameters to the connector, to free the prefiller's blocks.
    try:
        given = args[1] if len(args) > 1 else kwargs["kv_transfer_params"]
        request_checks.check_nixl(given, llm.vllm_config)
    except VLLMValidationError:
        return
    await wrapped(*args, **kwargs)
