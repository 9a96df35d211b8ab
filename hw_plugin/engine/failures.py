"""Ends, with an error, the requests that a worker could not run in a step."""

import time

import torch
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason, RequestError
from vllm.v1.request import Request, RequestStatus

from hw_plugin.config import releases
from hw_plugin.hooks.errors import StepError


def _spoilt_blocks(scheduler: Scheduler, request: Request) -> set[int]:
    """Returns the blocks written from this step on, which the prefix cache already lists."""
    start = request.num_computed_tokens - request.num_in_flight_tokens
    groups = scheduler.kv_cache_config.kv_cache_groups
    blocks = scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
    return {
        block.block_id
        for group, owned in zip(groups, blocks, strict=False)
        for block in owned[start // group.block_size :]
        if not block.is_null
    }


def _discard_kv(scheduler: Scheduler, errors: dict[str, StepError]) -> None:
    """Evicts failed requests' blocks, and preempts requests that took them for a prefix hit."""
    manager = scheduler.kv_cache_manager
    known = [scheduler.requests.get(name) for name, error in errors.items() if error.spoils_kv]
    spoilers = [request for request in known if request and not request.is_finished()]
    for request in spoilers:
        spoilt = _spoilt_blocks(scheduler, request)
        manager.evict_blocks(spoilt)
        for other in scheduler.running:
            groups = manager.get_block_ids(other.request_id)
            if other not in spoilers and any(spoilt.intersection(group) for group in groups):
                spoilers.append(other)
    for request in spoilers:
        if request.request_id not in errors:
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)


def end(scheduler: Scheduler, errors: dict[str, StepError]) -> list[Request]:
    """Ends the failed requests. Call it before update_from_output, which then skips them."""
    _discard_kv(scheduler, errors)
    return scheduler.finish_requests(errors, RequestStatus.FINISHED_ERROR)


def reply(replies: dict[int, EngineCoreOutputs], request: Request, error: StepError) -> None:
    code = "validation_error" if error.bad_request else "internal_error"
    output = EngineCoreOutput(
        request.request_id,
        [],
        # Without one, vLLM's offline output processor takes the request for a generating one.
        pooling_output=torch.empty(0) if request.pooling_params else None,
        finish_reason=FinishReason.ERROR,
        events=request.take_events(),
        trace_headers=request.trace_headers,
        error=RequestError(code=code, message=error.message),
    )
    releases.append_output(replies.setdefault(request.client_index, EngineCoreOutputs()), output)
