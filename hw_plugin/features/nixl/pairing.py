"""Pairs the two halves of a push by their request id, if the proxy gives no `transfer_id`."""

from hw_plugin.config.vllm_types import EngineCoreRequest, VllmConfig
from hw_plugin.connectors.feature import kv_connector


def with_transfer_id(
    request: EngineCoreRequest, name: str, config: VllmConfig
) -> EngineCoreRequest:
    if kv_connector(config) == "NixlPushConnector" and (params := request.sampling_params):
        extra = params.extra_args or {}
        if isinstance(given := extra.get("kv_transfer_params"), dict):
            given = given | {"transfer_id": given.get("transfer_id") or name}
            params.extra_args = extra | {"kv_transfer_params": given}
    return request
