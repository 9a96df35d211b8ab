"""What the engine-core clients do to serve a request on the rank that a proxy has chosen."""

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger
from vllm.v1.engine import EngineCoreRequest, EngineCoreRequestType
from vllm.v1.engine.core_client import AsyncMPClient, DPAsyncMPClient, DPLBAsyncMPClient

from hw_plugin.config.subclassing import extend
from hw_plugin.connectors.feature import has_peers
from hw_plugin.features.routing import rank_routing

logger = init_logger("vllm.hw_plugin")


class ProxyRoutedClient(DPLBAsyncMPClient):
    """A client that warns if the proxy assigns no rank. Its base class then balances the load."""

    def get_core_engine_for_request(self, request: EngineCoreRequest) -> bytes:
        extra = request.sampling_params and request.sampling_params.extra_args
        if request.data_parallel_rank is None and extra and extra.get("kv_transfer_params"):
            logger.warning_once(
                "A request has KV transfer parameters and no X-data-parallel-rank, so the proxy "
                "is not assigning ranks. Such requests are balanced, which loses prefix-cache "
                "hits. Start vllm-router with --intra-node-data-parallel-size."
            )
        return super().get_core_engine_for_request(request)


def for_instance(client: AsyncMPClient, config: VllmConfig) -> AsyncMPClient:
    """Returns the client, as a ProxyRoutedClient if a KV connector implies a proxy in front."""
    if isinstance(client, DPLBAsyncMPClient) and has_peers(config):
        extend(client, ProxyRoutedClient)
    return client


def give_rank(client: DPAsyncMPClient, request: EngineCoreRequest) -> None:
    if request.data_parallel_rank is None and (call := rank_routing.current_call.get()):
        request.data_parallel_rank = call.rank
    count = len(client.core_engines)
    if request.data_parallel_rank not in (None, *range(count)):
        raise VLLMValidationError(rank_routing.out_of_range(count), parameter="data_parallel_rank")


async def abort_on_other_engines(client: DPAsyncMPClient, requests: list[str]) -> None:
    """Sends the abort to every other engine, since the client does not record which has a request.

    An engine ignores an unknown id.
    """
    for engine in client.core_engines:
        if requests and engine != client.core_engine and not client.resources.engine_dead:
            await client._send_input(EngineCoreRequestType.ABORT, requests, engine)
