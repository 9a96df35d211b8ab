from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hijacks.registry import Hijack, Proceed
from hw_plugin.config import releases
from hw_plugin.config.upstream import members
from hw_plugin.connectors.nixl.feature import PUSH_WORKER

if TYPE_CHECKING:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import (
        NixlPushConnectorWorker,
    )

hijack = Hijack(
    "push_withdrawal",
    summary="Lets a decoder take back the blocks that it offered for a push, once the client has "
    "left.",
    reason="With NixlPushConnector, a decoder keeps an aborted request's blocks until the "
    "prefiller has written them. If the prefiller's half was aborted too, they are lost for good.",
    retire_when="vLLM's prefiller tells a decoder that it will not push.",
    requires=["nixl"],
)


hijack.relies_on(
    *members(
        PUSH_WORKER,
        "_push_writer_wake _reg_send_inbox _sending_transfers_lock _inflight_pushes "
        "_deferred_push_inbox _pending_d_registrations _ensure_handshake _remote_agents",
    )
)
hijack.relies_on(f"{PUSH_WORKER}.{releases.PUSH_RANKS}")


@hijack.around(
    f"{PUSH_WORKER}.__init__", signature="(self, vllm_config, engine_id, kv_cache_config)"
)
def init_worker(proceed: Proceed, worker: NixlPushConnectorWorker) -> None:
    from hw_plugin.connectors.nixl import withdrawal

    proceed()
    worker._push_writer_wake = withdrawal.LightSleep()


@hijack.adds(PUSH_WORKER)
def withdraw(self: NixlPushConnectorWorker, registration: dict[str, Any]) -> None:
    from hw_plugin.connectors.nixl import withdrawal

    withdrawal.ask(self, registration)


@hijack.around(f"{PUSH_WORKER}._handle_push_reg_notif", signature="(self, notif)")
def handle_registration(proceed: Proceed, worker: NixlPushConnectorWorker, *, notif: bytes) -> None:
    from hw_plugin.connectors.nixl import withdrawal

    if not withdrawal.answer(worker, notif):
        proceed()
