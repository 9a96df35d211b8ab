import asyncio

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hijacks.registry.binding import Arguments
from hw_plugin.config.vllm_types import (
    AsyncMPClient,
    DPAsyncMPClient,
    EngineCoreRequest,
    EngineCoreRequestType,
    VllmConfig,
)
from hw_plugin.features.routing import rank_routing

hijack = Hijack(
    "dp_rank_routing",
    summary="Serves a request on exactly the data-parallel rank that it names, on every route, and "
    "names that rank in the reply.",
    reason="vLLM drops a rank header that it cannot parse, never reads it on pooling routes, and "
    "ignores the rank in DPAsyncMPClient. A proxy's mistake then shows only as lost cache hits.",
    retire_when="vLLM validates and obeys the rank everywhere, and reports it.",
    dispensable=True,
)


_DP_CLIENT = f"{shared.CLIENTS}:DPAsyncMPClient"
hijack.relies_on(
    f"{_DP_CLIENT}._call_utility_async",
    f"{shared.CLIENTS}:DPLBAsyncMPClient.get_core_engine_for_request",
)
hijack.joins(shared.middleware)


@hijack.around(
    f"{shared.CLIENTS}:EngineCoreClient.make_async_mp_client",
    signature="(vllm_config, executor_class, collect_stats, client_addresses=..., "
    "client_count=..., client_index=..., renderer=...)",
)
def make_async_mp_client(proceed: Proceed, *, vllm_config: VllmConfig) -> object:
    from hw_plugin.features.routing import engine_core_clients

    return engine_core_clients.for_instance(proceed(), vllm_config)


@hijack.around(f"{_DP_CLIENT}.add_request_async", signature="async (self, request)")
async def add_request_async(
    proceed: Proceed, client: DPAsyncMPClient, *, request: EngineCoreRequest
) -> None:
    from hw_plugin.features.routing import engine_core_clients

    engine_core_clients.give_rank(client, request)
    await proceed()


@hijack.around(
    f"{shared.CLIENTS}:AsyncMPClient._send_input",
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
    from hw_plugin.features.routing import engine_core_clients

    await proceed()
    await engine_core_clients.abort_on_other_engines(client, request_ids)


@hijack.around(f"{_DP_CLIENT}.call_utility_async", signature="async (self, method, *args)")
async def call_utility_async(
    proceed: Proceed, client: DPAsyncMPClient, *, method: str, args: Arguments
) -> object:
    others = [engine for engine in client.core_engines if engine != client.core_engine]
    rest = (client._call_utility_async(method, *args, engine=engine) for engine in others)
    return (await asyncio.gather(proceed(), *rest))[0]
