"""Prefill and decode on separate instances, through vLLM's NIXL connectors."""

from collections.abc import Iterator
from importlib.util import find_spec

from hw_plugin.config import settings
from hw_plugin.config.features import Feature, Rule, uses_hijack
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.connectors.feature import NIXL_CONNECTORS, has_peers, kv_connector

PACKAGE = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
PUSH_WORKER = f"{PACKAGE}.push_worker:NixlPushConnectorWorker"


def _rules(config: VllmConfig) -> Iterator[Rule]:
    name = str(kv_connector(config))
    device = config.kv_transfer_config and config.kv_transfer_config.kv_buffer_device
    yield not find_spec("nixl"), f"{name} without NIXL", "Install the package's `disagg` extra"
    remedy = "Drop kv_buffer_device from --kv-transfer-config"
    yield device != "cpu", f"a KV buffer on {device}", remedy
    if (transfer := config.kv_transfer_config) and config.model_config:
        is_checked = transfer.get_from_extra_config("enforce_handshake_compat", True)
        if is_checked and settings.hijack_is_on("nixl_checks"):
            from hw_plugin.connectors import weights_identity

            cause = weights_identity.why_unknown(config.model_config, config.load_config)
            what = f"{name} with weights that no peer can compare, as {cause}"
            yield cause, what, "Serve them from a folder, with the default --load-format"
    pushing = ["nixl_push"] if name == "NixlPushConnector" else []
    for hijack in ("nixl_idle", "nixl_checks", *pushing):
        yield uses_hijack(name, hijack)


NIXL = Feature(
    "the NIXL connectors",
    lambda config: kv_connector(config) in NIXL_CONNECTORS,
    relies_on=[f"{PUSH_WORKER}._failed_recv_reqs"],
    rules=_rules,
    requires=["nixl"],
)
POLLING = Feature("polling KV transfers", has_peers, worker=[f"{__name__}.polling:TransferPolling"])
