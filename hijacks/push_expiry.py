from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members
from hw_plugin.connectors.nixl.feature import PUSH_WORKER

if TYPE_CHECKING:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import (
        NixlPushConnectorWorker,
    )

    from hw_plugin.connectors.nixl.expiry import Leases

hijack = Hijack(
    "push_expiry",
    summary="Fails a decoder's request once the prefiller's lease on its blocks has ended.",
    reason="With NixlPushConnector, a prefiller that has released a prompt's blocks tells nobody, "
    "so the decoder waits until its client leaves.",
    retire_when="vLLM's prefiller tells a decoder that it will not push.",
    requires=["nixl"],
)


hijack.relies_on(
    *members(
        PUSH_WORKER,
        "_push_writer_wake _reg_send_inbox _reqs_to_send _reqs_to_process _ensure_handshake "
        "_pending_d_registrations _recving_metadata _remote_agents _failed_recv_reqs",
    )
)


@hijack.adds(PUSH_WORKER)
def leases(self: NixlPushConnectorWorker) -> Leases:
    return vars(self)["hw_leases"]


@hijack.around(
    f"{PUSH_WORKER}.__init__", signature="(self, vllm_config, engine_id, kv_cache_config)"
)
def init_worker(proceed: Proceed, worker: NixlPushConnectorWorker) -> None:
    from hw_plugin.connectors.nixl import expiry, withdrawal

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
    if not leases(worker).handle(notif):
        proceed()
