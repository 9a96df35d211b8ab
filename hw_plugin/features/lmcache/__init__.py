"""LMCache on our paged cache. What we do not implement is refused before anything is allocated."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

from hw_plugin import logger
from hw_plugin.config.features import Feature, Rule, needs_hijack
from hw_plugin.config.model import has_eight_bits, is_recurrent
from hw_plugin.connectors.feature import LMCACHE_CONNECTOR, kv_connector

if TYPE_CHECKING:
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from vllm.config import VllmConfig


LAYOUTS = ("HND", "NHD")
# LMCache's option, and what to do instead.
_UNSUPPORTED = {
    "enable_blending": "Turn it off: whole prefixes are still reused",
    "use_gpu_connector_v3": "Turn it off: the paged connector does the same",
    "enable_pd": "Turn it off, and use NixlConnector to separate prefill from decode",
    "gds_path": "Use local_disk",
    "enable_hidden_state_cache": "Turn it off",
}


def _refusal(option: str, remedy: str) -> ValueError:
    return ValueError(f"LMCache's {option} is not supported on cpu (vllm-hw-plugin). {remedy}.")


def check(config: LMCacheEngineConfig, use_mla: bool = False, layout: str = "HND") -> None:
    for option, remedy in _UNSUPPORTED.items():
        if getattr(config, option):
            raise _refusal(option, remedy)
    if config.use_layerwise and config.enable_async_loading:
        raise _refusal("enable_async_loading with use_layerwise", "Turn one of them off")
    if config.remote_url and config.remote_serde == "cachegen":
        raise _refusal("remote_serde cachegen", "Use naive: a lossy entry fails its checksum")
    if use_mla:
        raise _refusal("KV layout for MLA (use_mla)", "Choose a model with standard attention")
    if layout not in LAYOUTS:
        raise _refusal(f"kv_layout {layout}", "Unset VLLM_KV_CACHE_LAYOUT")


def _lmcache_config(vllm_config: VllmConfig) -> LMCacheEngineConfig:
    """Returns the settings that LMCache will read from the environment and --kv-transfer-config."""
    from lmcache.inprocess.integration.vllm.utils import lmcache_get_or_create_config
    from lmcache.inprocess.integration.vllm.vllm_v1_adapter import LMCacheConnectorV1Impl

    config = copy.copy(lmcache_get_or_create_config())
    LMCacheConnectorV1Impl._apply_extra_config(None, config, vllm_config)
    return config


def _rules(config: VllmConfig) -> Iterator[Rule]:
    name, transfer = LMCACHE_CONNECTOR, config.kv_transfer_config
    missing = not find_spec("lmcache")
    yield missing, f"{name} without LMCache", "Install it as docs/lmcache.md says"
    yield (without_hijack := needs_hijack(name, "lmcache_connector"))
    # A later stage would store what it computed from an earlier stage's failed load.
    stages = config.parallel_config.pipeline_parallel_size
    yield stages > 1, "LMCache with pipeline parallelism", "Drop --pipeline-parallel-size"
    mixed = has_eight_bits(config) and config.cache_config.kv_cache_dtype_skip_layers
    yield mixed, "LMCache with layers of two cache types", "Drop --kv-cache-dtype-skip-layers"
    if model := config.model_config:
        arch = model.model_arch_config
        sizes = {arch[i].head_size for i in range(arch.total_num_hidden_layers)}
        # It stores a key and a value for each token, of one size in every layer.
        for hit, kind in (
            (is_recurrent(model), "recurrent layers"),
            (model.use_mla, "latent attention"),
            (len(sizes) > 1, "layers of several head sizes"),
        ):
            yield hit, f"LMCache with {kind}", "Use HW_PLUGIN_PROMPT_CACHE instead"
    if transfer and not (missing or without_hijack[0]):
        # Here as well as in the worker, where LMCache would log the error and serve with no cache.
        check(_lmcache_config(config))
        if transfer.kv_connector_extra_config.get("use_native"):
            raise _refusal("use_native", "Drop it: vLLM's own adapter is for an older LMCache")


def configure(vllm_config: VllmConfig) -> None:
    transfer, config = vllm_config.kv_transfer_config, _lmcache_config(vllm_config)
    assert transfer
    # A lost entry should cost time, and never a request.
    transfer.kv_load_failure_policy = "recompute"
    if config.pre_caching_hash_algorithm == "builtin" and "PYTHONHASHSEED" not in os.environ:
        transfer.kv_connector_extra_config["lmcache.pre_caching_hash_algorithm"] = "sha256_cbor"
        logger.info("LMCache hashes with sha256_cbor: Python's hash differs between processes.")


LMCACHE = Feature(
    "LMCache",
    lambda config: kv_connector(config) == LMCACHE_CONNECTOR,
    relies_on=["hw_plugin.features.lmcache.kv_copy"],
    rules=_rules,
    requires=["lmcache"],
    after_checks=configure,
    worker=[f"{__name__}.worker:LMCacheWorker"],
)
