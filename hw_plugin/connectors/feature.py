"""Which KV connectors can run: those that need no hook between layers, as a graph has none."""

from collections.abc import Iterator

from hw_plugin.config.features import Feature, Rule
from hw_plugin.config.upstream import members
from hw_plugin.config.vllm_types import VllmConfig

NIXL_CONNECTORS = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
LMCACHE_CONNECTOR = "LMCacheConnectorV1"
OFFLOADING_CONNECTOR = "OffloadingConnector"
OFFLOADED_BYTES = "hw_plugin_offloaded_bytes"  # A key in `additional_config`.
IDENTITY_RELIES_ON = (
    "vllm.config.model:ModelConfig._hf_config_revision",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._prepare_weights",
    "vllm.model_executor.model_loader.weight_utils:maybe_download_from_modelscope",
)


def kv_connector(config: VllmConfig) -> str | None:
    return config.kv_transfer_config.kv_connector if config.kv_transfer_config else None


def has_peers(config: VllmConfig) -> bool:
    """Whether there is a connector other than the prompt cache, which only uses files."""
    return bool(config.kv_transfer_config) and kv_connector(config) != OFFLOADING_CONNECTOR


def offloaded_bytes(config: VllmConfig) -> int:
    """Returns the bytes that vLLM's flags would offload to host memory, where our KV cache is."""
    more = config.additional_config
    return more.get(OFFLOADED_BYTES, 0) if isinstance(more, dict) else 0


def _rules(config: VllmConfig) -> Iterator[Rule]:
    name = kv_connector(config)
    if name == "LMCacheMPConnector":
        yield True, f"{name}, which does not import on this vLLM", f"Use {LMCACHE_CONNECTOR}"
    elif name not in (*NIXL_CONNECTORS, LMCACHE_CONNECTOR, OFFLOADING_CONNECTOR):
        remedy = f"Use {', '.join(NIXL_CONNECTORS)}, {LMCACHE_CONNECTOR} or HW_PLUGIN_PROMPT_CACHE"
        yield True, f"the KV connector {name}", remedy


KV_CONNECTORS = Feature(
    "KV connectors",
    lambda config: config.kv_transfer_config,
    relies_on=[
        *members(
            "vllm.v1.worker.cpu.kv_connector:ActiveKVConnector",
            "_disabled _pending_load_kwargs _start_load_kv post_forward",
        ),
        *IDENTITY_RELIES_ON,
    ],
    rules=_rules,
)
