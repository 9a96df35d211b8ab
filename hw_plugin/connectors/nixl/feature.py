"""What the NIXL connectors need, and what our code for them relies on in vLLM."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

from hw_plugin.config.features import Feature, Rule, uses_hijack
from hw_plugin.connectors.feature import NIXL_CONNECTORS, kv_connector

if TYPE_CHECKING:
    from vllm.config import VllmConfig

PACKAGE = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
PUSH_WORKER = f"{PACKAGE}.push_worker:NixlPushConnectorWorker"


def _rules(config: VllmConfig) -> Iterator[Rule]:
    name = str(kv_connector(config))
    device = config.kv_transfer_config and config.kv_transfer_config.kv_buffer_device
    yield not find_spec("nixl"), f"{name} without NIXL", "Install the package's `disagg` extra"
    remedy = "Drop kv_buffer_device from --kv-transfer-config"
    yield device != "cpu", f"a KV buffer on {device}", remedy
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
