from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from fastapi import Request

hijack = Hijack(
    "stored_responses",
    summary="Keeps responses for `previous_response_id` and `item_reference`, up to 256 "
    "MiB and for a day.",
    reason="vLLM's store is off by default, since it grows without end. It also loses tool calls, "
    "lets a client choose an id, and is not shared by a server's processes.",
    retire_when="vLLM has a bounded store that is on by default.",
)
_SERVING = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"


@hijack.around(
    f"{_SERVING}.create_responses",
    signature="async (self, request, raw_request=...)",
    outside="request_fields",
)
async def create(proceed: Proceed, *, request: Any, raw_request: Request | None) -> object:
    from hw_plugin.features.stored_responses import responses

    if raw_request is None:
        return await proceed()
    return await responses.create(request, raw_request, proceed)


@hijack.around(
    f"{_SERVING}.retrieve_responses", signature="async (self, response_id, starting_after, stream)"
)
async def retrieve(proceed: Proceed, *, response_id: str, stream: bool) -> object:
    from hw_plugin.features.stored_responses import responses

    return (not stream and responses.stored(response_id)) or await proceed()


@hijack.around("vllm.entrypoints.cli.serve:run_multi_api_server", signature="(args)")
def run_servers(proceed: Proceed) -> None:
    from hw_plugin.features.stored_responses import response_store

    response_store.share_with_children()
    proceed()
