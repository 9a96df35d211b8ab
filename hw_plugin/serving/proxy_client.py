"""The engine client of an instance that stands behind a prefill/decode proxy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.v1.engine.core_client import DPLBAsyncMPClient

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest

logger = init_logger("vllm.hw_plugin")


class ProxyRoutedClient(DPLBAsyncMPClient):
    """Placement is the proxy's. Its base class obeys a rank, and balances only what has none."""

    def get_core_engine_for_request(self, request: EngineCoreRequest) -> bytes:
        extra = request.sampling_params and request.sampling_params.extra_args
        if request.data_parallel_rank is None and extra and extra.get("kv_transfer_params"):
            logger.warning_once(
                "A request has KV transfer parameters and no X-data-parallel-rank, so the proxy "
                "is not assigning ranks. Such requests are balanced, which loses prefix-cache "
                "hits. Start vllm-router with --intra-node-data-parallel-size."
            )
        return super().get_core_engine_for_request(request)
