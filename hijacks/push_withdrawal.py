from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "push_withdrawal",
    summary="Lets a decoder take back the blocks that it offered for a push, once the client has "
    "left.",
    reason="With NixlPushConnector, a decoder keeps an aborted request's blocks until the "
    "prefiller has written them. If the prefiller's half was aborted too, they are lost for good.",
    retire_when="vLLM's prefiller tells a decoder that it will not push.",
    requires=["nixl"],
)

_WORKER = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker:NixlPushConnectorWorker"


@hijack.wraps(f"{_WORKER}.__init__", signature="(self, vllm_config, engine_id, kv_cache_config)")
def init_worker(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin.disagg import withdrawal

    wrapped(*args, **kwargs)
    worker._push_writer_wake = withdrawal.LightSleep()


@hijack.adds(_WORKER)
def withdraw(self: Any, registration: dict[str, Any]) -> None:
    from hw_plugin.disagg import withdrawal

    withdrawal.ask(self, registration)


@hijack.wraps(f"{_WORKER}._handle_push_reg_notif", signature="(self, notif)")
def handle_registration(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin.disagg import withdrawal

    if not withdrawal.answer(worker, *args, **kwargs):
        wrapped(*args, **kwargs)
