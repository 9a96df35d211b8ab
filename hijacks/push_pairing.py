from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import _clients
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.v1.engine.input_processor import InputProcessor

hijack = Hijack(
    "push_pairing",
    summary="Pairs the two halves of a push by their request id, if the proxy gives no "
    "`transfer_id`.",
    reason="From 0.36, NixlPushConnector pairs them only by `transfer_id`. Behind a proxy that "
    "does not set it, the decoder computes every prompt again.",
    retire_when="Every proxy in use sets `transfer_id`.",
    requires=["nixl"],
)


@hijack.around(_clients.PROCESS_INPUTS, signature=_clients.PROCESS_INPUTS_SIGNATURE)
def process_inputs(proceed: Proceed, processor: InputProcessor, *, request_id: str) -> object:
    request, transfer = proceed(), processor.vllm_config.kv_transfer_config
    extra = request.sampling_params and request.sampling_params.extra_args
    given = (extra or {}).get("kv_transfer_params")
    if transfer and transfer.kv_connector == "NixlPushConnector" and isinstance(given, dict):
        given = given | {"transfer_id": given.get("transfer_id") or request_id}
        request.sampling_params.extra_args = extra | {"kv_transfer_params": given}
    return request
