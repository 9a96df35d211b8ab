from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import shared
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi.exceptions import RequestValidationError
    from vllm.pooling_params import PoolingParams
    from vllm.renderers.params import TokenizeParams
    from vllm.sampling_params import SamplingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.input_processor import InputProcessor


hijack = Hijack(
    "request_checks",
    summary="Refuses with 400, 413 or 429, before any work is done, a request that is too large or "
    "that the engine could not take.",
    reason="vLLM takes bodies, images and schemas of any cost, checks token ids against the "
    "tokenizer and not the model, and finds that a value cannot be serialized after it has "
    "queued it.",
    retire_when="vLLM limits bodies and prompts, and gives validate_request its configuration.",
)


_PROCESSOR = "vllm.v1.engine.input_processor:InputProcessor"
_LLM = "vllm.v1.engine.async_llm:AsyncLLM"
hijack.joins(shared.middleware)


@hijack.around("vllm.multimodal.media.image:ImageMediaIO.load_bytes", signature="(self, data)")
def load_image(proceed: Proceed, *, data: bytes) -> object:
    from hw_plugin.features.input_checks import image_memory

    return image_memory.decode(data, proceed)


@hijack.around(
    "vllm.renderers.params:TokenizeParams._text_len_check", signature="(self, tokenizer, text)"
)
def check_text_length(proceed: Proceed, params: TokenizeParams) -> str:
    from hw_plugin.features.input_checks import request_checks

    # Only what vLLM has not refused or cut down already.
    text = proceed()
    request_checks.check_prompt_text(text, params.max_total_tokens)
    return text


@hijack.around(f"{_PROCESSOR}._validate_params", signature="(self, params, supported_tasks)")
def validate_params(proceed: Proceed, *, params: SamplingParams | PoolingParams) -> object:
    from hw_plugin.features.input_checks import request_checks

    request_checks.check_grammar(params)
    return proceed()


@hijack.around(shared.PROCESS_INPUTS, signature=shared.PROCESS_INPUTS_SIGNATURE)
def process_inputs(proceed: Proceed, processor: InputProcessor) -> object:
    from hw_plugin.features.input_checks import request_checks

    request = proceed()
    request_checks.check_processed(request, processor.vllm_config)
    return request


@hijack.around("vllm.multimodal.cache.factories:_get_cache_type", signature="(vllm_config)")
def get_cache_type(proceed: Proceed) -> str | None:
    # With "lru" the API server sends an image once, and takes the engine to have it from then on.
    # If that first request is refused, the next one with the same image gets a 500.
    kind = proceed()
    return "processor_only" if kind == "lru" else kind


# The last step before a request is queued, in the asynchronous engine and in the offline one.
@hijack.around(f"{_PROCESSOR}.assign_request_id", signature="(request)")
def assign_request_id(proceed: Proceed, *, request: EngineCoreRequest) -> None:
    from hw_plugin.features.input_checks import request_checks

    request_checks.check_travels(request)
    proceed()


@hijack.around(
    f"{_LLM}.scale_elastic_ep", signature="async (self, new_data_parallel_size, drain_timeout=...)"
)
async def scale_elastic_ep(proceed: Proceed, llm: AsyncLLM, *, new_data_parallel_size: int) -> None:
    # vLLM would replace its metrics, and only then fail with 500.
    parallel = llm.vllm_config.parallel_config
    if not parallel.enable_elastic_ep and new_data_parallel_size != parallel.data_parallel_size:
        raise ValueError("This server cannot scale: it was not started with --enable-elastic-ep.")
    await proceed()


@hijack.around(
    f"{_LLM}.notify_kv_transfer_request_rejected",
    signature="async (self, request_id, kv_transfer_params, *, data_parallel_rank=...)",
)
async def notify_rejected(proceed: Proceed, llm: AsyncLLM, *, kv_transfer_params: object) -> None:
    from vllm.exceptions import VLLMValidationError

    from hw_plugin.features.input_checks import request_checks

    # vLLM passes a refused request's parameters to the connector, to free the prefiller's blocks.
    try:
        request_checks.check_nixl(kv_transfer_params, llm.vllm_config)
    except VLLMValidationError:
        return
    await proceed()


@hijack.around(
    "vllm.entrypoints.serve.exception_handling.handlers.validation:validation_exception_handler",
    signature="async (req, exc)",
)
async def report_invalid(proceed: Proceed, *, exc: RequestValidationError) -> object:
    from hw_plugin.features.input_checks import validation_errors

    return await proceed(exc=type(exc)(validation_errors.relevant(exc.errors())))
