import hashlib
import logging
from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "nixl_checks",
    summary="Fails a transfer from a prefiller with other weights, or of blocks that do not match "
    "the prompt, and only that transfer.",
    reason="NIXL's compatibility hash leaves out `--quantization` and `--revision`, and a "
    "decoder's engine dies on block ids that it cannot read.",
    retire_when="vLLM hashes both flags, and catches what starting a read raises.",
    requires=["nixl"],
)

_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"


@hijack.wraps(
    f"{_NIXL}.metadata:compute_nixl_compatibility_hash",
    signature="(vllm_config, attn_backend_name, transfer_mode=...)",
)
def compatibility_hash(wrapped: Any, _: None, args: Any, kwargs: Any) -> str:
    from hw_plugin import weights_identity

    plain = wrapped(*args, **kwargs)
    options = weights_identity.options(args[0] if args else kwargs["vllm_config"])
    # With none of them set it stays vLLM's, so that servers can be upgraded one at a time.
    return hashlib.sha256(f"{plain}{options}".encode()).hexdigest() if options else plain


@hijack.wraps(
    f"{_NIXL}.pull_worker:NixlPullConnectorWorker._read_blocks_for_req",
    signature="(self, req_id, meta)",
)
def read_blocks(wrapped: Any, worker: Any, args: Any, kwargs: Any) -> None:
    try:
        wrapped(*args, **kwargs)
    except Exception:
        logging.getLogger("vllm.hw_plugin").exception("The KV of %s cannot be read.", args[0])
        worker._failed_recv_reqs.put(args[0])
