from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "push_expiry",
    summary="Fails a decoder's request once the prefiller's lease on its blocks has ended.",
    reason="With NixlPushConnector, a prefiller that has released a prompt's blocks tells nobody, "
    "so the decoder waits until its client leaves.",
    retire_when="vLLM's prefiller tells a decoder that it will not push.",
    requires=["nixl"],
)

_WORKER = "vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker:NixlPushConnectorWorker"


@hijack.wraps(f"{_WORKER}.__init__", signature="(self, vllm_config, engine_id, kv_cache_config)")
def init_worker(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin.disagg import expiry, withdrawal

    wrapped(*args, **kwargs)
    worker.leases = expiry.Leases(worker)
    worker._push_writer_wake = withdrawal.LightSleep()


@hijack.wraps(f"{_WORKER}._reap_expired_send_leases", signature="(self, done_sending)")
def reap_expired(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> None:
    held = set(worker._reqs_to_send)
    wrapped(*args, **kwargs)
    worker.leases.released(held - worker._reqs_to_send.keys(), expired=True)


@hijack.wraps(f"{_WORKER}.get_transfer_results", signature="(self)")
def get_transfer_results(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> Any:
    results = wrapped(*args, **kwargs)
    worker.leases.released(results.finished_sending, expired=False)
    return results


@hijack.wraps(f"{_WORKER}._handle_push_reg_notif", signature="(self, notif)")
def handle_registration(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> None:
    if not worker.leases.handle(*args, **kwargs):
        wrapped(*args, **kwargs)
