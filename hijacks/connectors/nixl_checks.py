import hashlib

from hijacks.registry import Hijack, Proceed
from hw_plugin import logger
from hw_plugin.config.vllm_types import NixlPullConnectorWorker, VllmConfig
from hw_plugin.features.nixl import PACKAGE

hijack = Hijack(
    "nixl_checks",
    summary="Fails a transfer from a prefiller with other weights or settings, or of blocks that "
    "do not match the prompt, and only that transfer.",
    reason="NIXL's compatibility hash knows the weights only by the model's name, and a "
    "decoder's engine dies on block ids that it cannot read.",
    retire_when="vLLM hashes the weights, and catches what starting a read raises.",
    requires=["nixl"],
    dispensable=True,
)


_PULL_WORKER = f"{PACKAGE}.pull_worker:NixlPullConnectorWorker"
hijack.relies_on(f"{_PULL_WORKER}._failed_recv_reqs")


@hijack.around(
    f"{PACKAGE}.metadata:compute_nixl_compatibility_hash",
    signature="(vllm_config, attn_backend_name, transfer_mode=...)",
)
def compatibility_hash(proceed: Proceed, *, vllm_config: VllmConfig) -> str:
    from hw_plugin.connectors import identity
    from hw_plugin.connectors.identity_fields import Reach

    ours = identity.of(vllm_config).digest(Reach.KV)
    return hashlib.sha256(f"{proceed()}{ours}".encode()).hexdigest()


@hijack.around(f"{_PULL_WORKER}._read_blocks_for_req", signature="(self, req_id, meta)")
def read_blocks(proceed: Proceed, worker: NixlPullConnectorWorker, *, req_id: str) -> None:
    try:
        proceed()
    except Exception:
        logger.exception("The KV of %s cannot be read.", req_id)
        worker._failed_recv_reqs.put(req_id)
