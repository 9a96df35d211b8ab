import asyncio
from typing import Any

from hijacks._clients import CLIENTS
from hijacks.registry import Hijack
from hw_plugin.disagg import ranks

hijack = Hijack(
    "dp_rank_routing",
    summary="Serves a request on exactly the data-parallel rank that it names, on every route, and "
    "names that rank in the reply.",
    reason="vLLM drops a rank header that it cannot parse, never reads it on pooling routes, and "
    "ignores the rank in DPAsyncMPClient. A proxy's mistake then shows only as lost cache hits.",
    retire_when="vLLM validates and obeys the rank everywhere, and reports it.",
)


def _only(args: Any, kwargs: Any) -> Any:
    return args[0] if args else next(iter(kwargs.values()))


@hijack.wraps(
    "vllm.entrypoints.serve.middleware.register:init_entrypoints_middleware",
    signature="(args, app, supported_tasks)",
)
def init_entrypoints_middleware(wrapped: Any, _: None, args: Any, kwargs: Any) -> None:
    # Added first, so it runs last: after the API key is checked.
    (kwargs.get("app") or args[1]).add_middleware(ranks.RankMiddleware)
    wrapped(*args, **kwargs)


@hijack.wraps(
    f"{CLIENTS}:EngineCoreClient.make_async_mp_client",
    signature="(vllm_config, executor_class, collect_stats, client_addresses=..., "
    "client_count=..., client_index=..., renderer=...)",
)
def make_async_mp_client(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
    from hw_plugin.disagg.client import ProxyRoutedClient

    config = kwargs.get("vllm_config") or args[0]
    parallel = config.parallel_config
    balances = parallel.data_parallel_size > 1 and not parallel.data_parallel_external_lb
    return (ProxyRoutedClient if balances and config.kv_transfer_config else wrapped)(
        *args, **kwargs
    )


@hijack.wraps(f"{CLIENTS}:DPAsyncMPClient.add_request_async", signature="async (self, request)")
async def add_request_async(wrapped: Any, client: Any, args: Any, kwargs: Any) -> None:
    from vllm.exceptions import VLLMValidationError

    request = _only(args, kwargs)
    if request.data_parallel_rank is None and (call := ranks.current_call.get()):
        request.data_parallel_rank = call.rank
    count = len(client.core_engines)
    if request.data_parallel_rank not in (None, *range(count)):
        raise VLLMValidationError(ranks.out_of_range(count), parameter="data_parallel_rank")
    await wrapped(request)


@hijack.wraps(
    f"{CLIENTS}:AsyncMPClient._send_input", signature="(self, request_type, request, engine=...)"
)
def send_input(wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
    def note(request_type: Any, request: Any, engine: bytes | None = None) -> None:
        if request_type.name == "ADD" and (call := ranks.current_call.get()):
            call.served_by.add(client.core_engines.index(engine or client.core_engine))

    note(*args, **kwargs)
    return wrapped(*args, **kwargs)


# DPLBAsyncMPClient overrides the next three, and does them right.


@hijack.wraps(f"{CLIENTS}:DPAsyncMPClient.get_core_engine_for_request", signature="(self, request)")
def get_core_engine_for_request(wrapped: Any, client: Any, args: Any, kwargs: Any) -> bytes:
    request = _only(args, kwargs)
    rank = request.data_parallel_rank
    return wrapped(request) if rank is None else client.core_engines[rank]


@hijack.wraps(
    f"{CLIENTS}:DPAsyncMPClient.abort_requests_async", signature="async (self, request_ids)"
)
async def abort_requests_async(wrapped: Any, client: Any, args: Any, kwargs: Any) -> None:
    from vllm.v1.engine import EngineCoreRequestType

    request_ids = _only(args, kwargs)
    await wrapped(request_ids)
    # This client keeps no record of where a request went. An engine ignores an id that it lacks.
    for engine in client.core_engines:
        if request_ids and engine != client.core_engine and not client.resources.engine_dead:
            await client._send_input(EngineCoreRequestType.ABORT, request_ids, engine)


@hijack.wraps(
    f"{CLIENTS}:DPAsyncMPClient.call_utility_async", signature="async (self, method, *args)"
)
async def call_utility_async(wrapped: Any, client: Any, args: Any, kwargs: Any) -> Any:
    others = [engine for engine in client.core_engines if engine != client.core_engine]
    rest = (client._call_utility_async(*args, **kwargs, engine=engine) for engine in others)
    return (await asyncio.gather(wrapped(*args, **kwargs), *rest))[0]
