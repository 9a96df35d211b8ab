from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed
from hijacks.registry.binding import Arguments
from hw_plugin.serving import rank_routing

if TYPE_CHECKING:
    from fastapi import FastAPI
    from vllm.config import VllmConfig
    from vllm.v1.engine import EngineCoreRequest, EngineCoreRequestType
    from vllm.v1.engine.core_client import AsyncMPClient, DPAsyncMPClient

hijack = Hijack(
    "dp_rank_routing",
    summary="Serves a request on exactly the data-parallel rank that it names, on every route, and "
    "names that rank in the reply.",
    reason="vLLM drops a rank header that it cannot parse, never reads it on pooling routes, and "
    "ignores the rank in DPAsyncMPClient. A proxy's mistake then shows only as lost cache hits.",
    retire_when="vLLM validates and obeys the rank everywhere, and reports it.",
)


_DP_CLIENT = f"{_clients.CLIENTS}:DPAsyncMPClient"
hijack.relies_on(
    f"{_DP_CLIENT}._call_utility_async",
    f"{_clients.CLIENTS}:DPLBAsyncMPClient.get_core_engine_for_request",
)


@hijack.around(_clients.MIDDLEWARE, signature=_clients.MIDDLEWARE_SIGNATURE)
def init_entrypoints_middleware(proceed: Proceed, *, app: FastAPI) -> None:
    # Added first, so it runs last: after the API key is checked.
    app.add_middleware(rank_routing.RankMiddleware)
    proceed()


@hijack.around(
    f"{_clients.CLIENTS}:EngineCoreClient.make_async_mp_client",
    signature="(vllm_config, executor_class, collect_stats, client_addresses=..., "
    "client_count=..., client_index=..., renderer=...)",
)
def make_async_mp_client(proceed: Proceed, *, vllm_config: VllmConfig) -> object:
    from vllm.v1.engine.core_client import DPLBAsyncMPClient

    from hw_plugin.config.subclassing import extend
    from hw_plugin.serving.proxy_client import ProxyRoutedClient

    client = proceed()
    if isinstance(client, DPLBAsyncMPClient) and vllm_config.kv_transfer_config:
        extend(client, ProxyRoutedClient)
    return client


@hijack.around(f"{_DP_CLIENT}.add_request_async", signature="async (self, request)")
async def add_request_async(
    proceed: Proceed, client: DPAsyncMPClient, *, request: EngineCoreRequest
) -> None:
    from vllm.exceptions import VLLMValidationError

    if request.data_parallel_rank is None and (call := rank_routing.current_call.get()):
        request.data_parallel_rank = call.rank
    count = len(client.core_engines)
    if request.data_parallel_rank not in (None, *range(count)):
        raise VLLMValidationError(rank_routing.out_of_range(count), parameter="data_parallel_rank")
    await proceed()


@hijack.around(
    f"{_clients.CLIENTS}:AsyncMPClient._send_input",
    signature="(self, request_type, request, engine=...)",
)
def send_input(
    proceed: Proceed,
    client: AsyncMPClient,
    *,
    request_type: EngineCoreRequestType,
    engine: bytes | None,
) -> object:
    if request_type.name == "ADD" and (call := rank_routing.current_call.get()):
        call.served_by.add(client.core_engines.index(engine or client.core_engine))
    return proceed()


# The next three are for DPAsyncMPClient alone. DPLBAsyncMPClient overrides them, and is right.


@hijack.around(f"{_DP_CLIENT}.get_core_engine_for_request", signature="(self, request)")
def get_core_engine_for_request(
    proceed: Proceed, client: DPAsyncMPClient, *, request: EngineCoreRequest
) -> bytes:
    rank = request.data_parallel_rank
    return proceed() if rank is None else client.core_engines[rank]


@hijack.around(f"{_DP_CLIENT}.abort_requests_async", signature="async (self, request_ids)")
async def abort_requests_async(
    proceed: Proceed, client: DPAsyncMPClient, *, request_ids: list[str]
) -> None:
    from vllm.v1.engine import EngineCoreRequestType

    await proceed()
    # This client keeps no record of where a request went. An engine ignores an id that it lacks.
    for engine in client.core_engines:
        if request_ids and engine != client.core_engine and not client.resources.engine_dead:
            await client._send_input(EngineCoreRequestType.ABORT, request_ids, engine)


@hijack.around(f"{_DP_CLIENT}.call_utility_async", signature="async (self, method, *args)")
async def call_utility_async(
    proceed: Proceed, client: DPAsyncMPClient, *, method: str, args: Arguments
) -> object:
    others = [engine for engine in client.core_engines if engine != client.core_engine]
    rest = (client._call_utility_async(method, *args, engine=engine) for engine in others)
    return (await asyncio.gather(proceed(), *rest))[0]
