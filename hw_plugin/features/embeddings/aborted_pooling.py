"""Gives an error to a pooling request that the engine has ended without a result."""

from collections.abc import Iterable

import torch
from vllm.v1.engine import FinishReason, RequestError

from hw_plugin.config.vllm_types import EngineCoreOutput, OutputProcessor

_ABORTED = RequestError(
    code="engine_paused",
    message="The request was aborted, because the engine was paused, put to sleep or shut down. "
    "Send it again once the engine is running.",
    retryable=True,
)
_FAILED = RequestError(code="internal_error", message="The engine failed to run the request.")


def explain(processor: OutputProcessor, outputs: Iterable[EngineCoreOutput]) -> None:
    """Gives an empty tensor and an error to each pooling output that has ended with no result.

    vLLM takes any output without a pooled tensor for that of a generating request.
    """
    for output in outputs:
        if output.finish_reason is not None and output.pooling_output is None:
            state = processor.request_states.get(output.request_id)
            if state and state.detokenizer is None:
                output.pooling_output = torch.empty(0)
                if output.finish_reason == FinishReason.ABORT:
                    output.error = output.error or _ABORTED
                elif not output.mm_cache_miss_hashes:  # vLLM has an error of its own for those.
                    output.error = output.error or _FAILED
