"""`previous_response_id`, as if the client had sent the whole conversation again.

That is how clients without a store talk to vLLM, and unlike vLLM's own store it keeps tool calls
and reasoning.
"""

from __future__ import annotations

import functools
import pickle
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from fastapi import Request
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.exceptions import VLLMValidationError

from hw_plugin.api import response_store

_STORED_BYTES = response_store.MOST_BYTES // 4


class _Turn(NamedTuple):
    inputs: list[Any]  # The conversation's items before this response, as a client sends them.
    response: ResponsesResponse


@functools.cache
def _shared(has_siblings: bool) -> response_store.Store:
    return response_store.of_parent() if has_siblings else response_store.Store()


def _store(serving: Any) -> response_store.Store:
    return _shared(serving.engine_client.vllm_config.parallel_config._api_process_count > 1)


def _find(serving: Any, name: str | None) -> _Turn | None:
    entry = name and _store(serving).get(name)
    return pickle.loads(entry) if entry else None


def stored(serving: Any, name: str) -> ResponsesResponse | None:
    turn = _find(serving, name)
    return turn.response if turn else None


async def _keeping_the_end(
    events: AsyncGenerator[Any, None], keep: Callable[[ResponsesResponse], None]
) -> AsyncGenerator[Any, None]:
    async with aclosing(events):
        async for event in events:
            if getattr(event, "type", None) in ("response.completed", "response.incomplete"):
                keep(event.response)
            yield event


async def create(
    serving: Any, request: ResponsesRequest, http: Request, proceed: Callable[[], Awaitable[Any]]
) -> Any:
    body, previous = await http.json(), request.previous_response_id
    given = body["input"]
    inputs = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if earlier := _find(serving, previous):
        outputs = earlier.response.model_dump(mode="json", by_alias=True, exclude_none=True)
        inputs = [*earlier.inputs, *outputs["output"], *inputs]
        request.input = ResponsesRequest.model_validate(body | {"input": inputs}).input
        request.previous_response_id = None
    # An id that a client has chosen can be guessed, so it is stored only with a secret added.
    names_itself = "request_id" in body
    keeps = request.store and not request.background and (not names_itself or "store" in body)
    if keeps:
        if len(pickle.dumps(inputs)) > _STORED_BYTES:
            message = f"A stored conversation may have {_STORED_BYTES >> 20} MiB. Set store=false."
            raise VLLMValidationError(message, parameter="input")
        prefix = request.request_id if names_itself else "resp"
        request.request_id = f"{prefix}_{secrets.token_hex(24)}"

    def keep(response: ResponsesResponse) -> None:
        if keeps:
            _store(serving).put(response.id, pickle.dumps(_Turn(inputs, response)))

    result = await proceed()
    request.previous_response_id = previous  # A stream's events are made later, and repeat it.
    if isinstance(result, ResponsesResponse):
        result.previous_response_id = previous
        keep(result)
    return _keeping_the_end(result, keep) if isinstance(result, AsyncGenerator) else result
