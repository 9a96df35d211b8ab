"""`previous_response_id` and `item_reference`, as if the client had sent every item again.

That is how clients without a store talk to vLLM, and unlike vLLM's own store it keeps tool calls
and reasoning.
"""

import copy
import json
import pickle
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Request
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.exceptions import VLLMNotFoundError, VLLMValidationError

from hw_plugin.features.stored_responses import response_store

_STORED_BYTES = response_store.MOST_BYTES // 4
_TOO_LARGE = f"A stored conversation may have {_STORED_BYTES >> 20} MiB. Set store=false."


# gpt-oss can also call tools that are not the client's, which vLLM does not take back as input.
_REPLAYED = {"message", "reasoning", "function_call", "custom_tool_call", "tool_search_call"}


def _history(name: str | None) -> tuple[list[Any], int] | None:
    """Returns the items up to that response and their bytes, or None if a turn is not stored."""
    turns, size = [], 0
    while name:
        if not (entry := response_store.store().get(f"items {name}")):
            return None
        name, items = json.loads(entry)
        turns.append(items)
        size += len(entry)
    return [item for items in reversed(turns) for item in items], size


def stored(name: str) -> ResponsesResponse | None:
    entry = response_store.store().get(f"response {name}")
    return pickle.loads(entry) if entry else None


def _resolved(inputs: list[Any]) -> list[Any]:
    """Returns the items, with each `item_reference` replaced by the stored item that it names."""
    store, size = response_store.store(), 0
    found = [*inputs]
    for place, item in enumerate(inputs):
        # A reference may leave its type out.
        if item.get("type") == "item_reference" or item.keys() - {"type"} == {"id"}:
            if not (entry := store.get(f"item {item['id']}")):
                message = f"There is no stored item {item['id']!r:.100}. Send the item itself."
                raise VLLMNotFoundError(message)
            if (size := size + len(entry)) > _STORED_BYTES:
                raise VLLMValidationError(_TOO_LARGE, parameter="input")
            found[place] = json.loads(entry)
    return found


def _keep(previous: str | None, inputs: list[Any], response: ResponsesResponse) -> None:
    outputs = response.model_dump(mode="json", by_alias=True, exclude_none=True)["output"]
    outputs = [item for item in outputs if item["type"] in _REPLAYED]
    for item in outputs:
        response_store.store().put(f"item {item.get('id')}", json.dumps(item).encode())
    items = [*inputs, *outputs]
    response_store.store().put(f"response {response.id}", pickle.dumps(response))
    response_store.store().put(f"items {response.id}", json.dumps([previous, items]).encode())


async def _keeping_the_end(
    events: AsyncGenerator[Any, None], previous: str | None, inputs: list[Any]
) -> AsyncGenerator[Any, None]:
    async with aclosing(events):
        async for event in events:
            if getattr(event, "type", None) in ("response.completed", "response.incomplete"):
                _keep(previous, inputs, event.response)
            yield event


async def create(
    request: ResponsesRequest, http: Request, proceed: Callable[..., Awaitable[Any]]
) -> Any:
    # Parsed afresh each time, since vLLM's validation changes what it is given.
    text, previous = await http.body(), request.previous_response_id
    body = json.loads(text)
    given = body["input"]
    sent = [{"role": "user", "content": given}] if isinstance(given, str) else given
    inputs = _resolved(sent)
    if request.previous_input_messages or not (history := _history(previous)):
        return await proceed()  # vLLM looks in its own store, or answers 404.
    earlier, size = history
    if previous or inputs != sent:
        whole = {"input": [*earlier, *copy.deepcopy(inputs)], "previous_response_id": None}
        request = ResponsesRequest.model_validate(json.loads(text) | whole)
    # An id that a client has chosen can be guessed, so it is stored only with a secret added.
    names_itself = "request_id" in body
    keeps = request.store and not request.background and (not names_itself or "store" in body)
    if keeps:
        if size + len(text) > _STORED_BYTES:
            raise VLLMValidationError(_TOO_LARGE, parameter="input")
        prefix = request.request_id if names_itself else "resp"
        request.request_id = f"{prefix}_{secrets.token_hex(24)}"
    result = await proceed(request=request)
    request.previous_response_id = previous  # A stream's events are made later, and repeat it.
    if isinstance(result, ResponsesResponse):
        result.previous_response_id = previous
        if keeps:
            _keep(previous, inputs, result)
    elif keeps and isinstance(result, AsyncGenerator):
        return _keeping_the_end(result, previous, inputs)
    return result
