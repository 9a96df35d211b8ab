from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config import releases
from hw_plugin.config.upstream import members
from hw_plugin.features.nixl import PUSH_WORKER, pairing

if TYPE_CHECKING:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import (
        NixlPushConnectorWorker,
    )
    from vllm.v1.engine.input_processor import InputProcessor

    from hw_plugin.features.nixl.expiry import Leases

hijack = Hijack(
    "nixl_push",
    summary="With NixlPushConnector, pairs the halves of a request that has no `transfer_id`, and "
    "ends a decoder's wait once its client has left or the prefiller's lease has ended.",
    reason="vLLM pairs them only by `transfer_id`, which not every proxy sets. A prefiller that "
    "will not push tells nobody, so the decoder's blocks are lost for good.",
    retire_when="Every proxy sets `transfer_id`, and a prefiller says when it will not push.",
    requires=["nixl"],
    dispensable=True,
)
hijack.relies_on(
    *members(
        PUSH_WORKER,
        "_push_writer_wake _reg_send_inbox _reqs_to_send _reqs_to_process _ensure_handshake "
        "_pending_d_registrations _recving_metadata _remote_agents _failed_recv_reqs "
        f"_sending_transfers_lock _inflight_pushes _deferred_push_inbox {releases.PUSH_RANKS}",
    )
)


@hijack.around(
    shared.PROCESS_INPUTS, signature=shared.PROCESS_INPUTS_SIGNATURE, outside="request_checks"
)
def process_inputs(proceed: Proceed, processor: InputProcessor, *, request_id: str) -> object:
    return pairing.with_transfer_id(proceed(), request_id, processor.vllm_config)


@hijack.adds(PUSH_WORKER)
def leases(self: NixlPushConnectorWorker) -> Leases:
    return vars(self)["hw_leases"]


@hijack.around(
    f"{PUSH_WORKER}.__init__", signature="(self, vllm_config, engine_id, kv_cache_config)"
)
def init_worker(proceed: Proceed, worker: NixlPushConnectorWorker) -> None:
    from hw_plugin.features.nixl import expiry, withdrawal

    proceed()
    worker._push_writer_wake = withdrawal.LightSleep()
    vars(worker)["hw_leases"] = expiry.Leases(worker)


@hijack.around(f"{PUSH_WORKER}._reap_expired_send_leases", signature="(self, done_sending)")
def reap_expired(proceed: Proceed, worker: NixlPushConnectorWorker) -> None:
    held = set(worker._reqs_to_send)
    proceed()
    leases(worker).released(held - worker._reqs_to_send.keys(), expired=True)


@hijack.around(f"{PUSH_WORKER}.get_transfer_results", signature="(self)")
def get_transfer_results(proceed: Proceed, worker: NixlPushConnectorWorker) -> object:
    results = proceed()
    leases(worker).released(results.finished_sending, expired=False)
    return results


@hijack.around(f"{PUSH_WORKER}._handle_push_reg_notif", signature="(self, notif)")
def handle_registration(proceed: Proceed, worker: NixlPushConnectorWorker, *, notif: bytes) -> None:
    from hw_plugin.features.nixl import withdrawal

    if not (withdrawal.answer(worker, notif) or leases(worker).handle(notif)):
        proceed()
