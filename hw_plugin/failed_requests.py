"""Ends, with an error, the requests that a worker could not run in a step."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason, RequestError
from vllm.v1.request import RequestStatus


def _spoilt_blocks(scheduler: Any, request: Any) -> set[int]:
    """Those written from this step on. The prefix cache lists them before they are computed."""
    start = request.num_computed_tokens - request.num_in_flight_tokens
    groups = scheduler.kv_cache_config.kv_cache_groups
    blocks = scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
    return {
        block.block_id
        for group, owned in zip(groups, blocks, strict=False)
        for block in owned[start // group.block_size :]
        if not block.is_null
    }


def _finish(scheduler: Any, messages: dict[str, str]) -> list[Any]:
    for name, message in list(messages.items()):
        request = scheduler.requests.get(name)
        if request is None or not (spoilt := _spoilt_blocks(scheduler, request)):
            continue
        scheduler.kv_cache_manager.evict_blocks(spoilt)
        for other in scheduler.running:
            shared = scheduler.kv_cache_manager.get_block_ids(other.request_id)
            if any(spoilt.intersection(group) for group in shared):
                messages.setdefault(other.request_id, message)
                scheduler.kv_cache_manager.evict_blocks(_spoilt_blocks(scheduler, other))
    return scheduler.finish_requests(messages, RequestStatus.FINISHED_ERROR)


def end(scheduler: Any, messages: dict[str, str], original: Callable[[], Any]) -> Any:
    """Around update_from_output, which then passes over the ended requests and their tokens."""
    ended = _finish(scheduler, messages)
    replies = original()
    for request in ended:
        error = RequestError(code="internal_error", message=messages[request.request_id])
        reply = EngineCoreOutput(
            request.request_id,
            [],
            finish_reason=FinishReason.ERROR,
            events=request.take_events(),
            trace_headers=request.trace_headers,
            error=error,
        )
        replies.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(reply)
    return replies
