"""What LMCache can be asked for that we do not implement, refused before anything is allocated."""

import copy
import logging
import os
from typing import Any

logger = logging.getLogger("vllm.hw_plugin")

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


def check(config: Any, use_mla: bool = False, layout: str = "HND") -> None:
    """Takes an LMCacheEngineConfig."""
    for option, remedy in _UNSUPPORTED.items():
        if getattr(config, option):
            raise _refusal(option, remedy)
    if config.use_layerwise and config.enable_async_loading:
        raise _refusal("enable_async_loading with use_layerwise", "Turn one of them off")
    if use_mla:
        raise _refusal("KV layout for MLA (use_mla)", "Choose a model with standard attention")
    if layout not in LAYOUTS:
        raise _refusal(f"kv_layout {layout}", "Unset VLLM_KV_CACHE_LAYOUT")


def configure(vllm_config: Any) -> None:
    """Checks here too, since LMCache would log the factory's error and serve without a cache."""
    from lmcache.inprocess.integration.vllm.utils import lmcache_get_or_create_config
    from lmcache.inprocess.integration.vllm.vllm_v1_adapter import LMCacheConnectorV1Impl

    transfer = vllm_config.kv_transfer_config
    config = copy.copy(lmcache_get_or_create_config())
    LMCacheConnectorV1Impl._apply_extra_config(None, config, vllm_config)
    check(config)
    if transfer.kv_connector_extra_config.get("use_native"):
        raise _refusal("use_native", "Drop it: vLLM's own adapter is for an older LMCache")
    # A lost entry should cost time, and never a request.
    transfer.kv_load_failure_policy = "recompute"
    if config.pre_caching_hash_algorithm == "builtin" and "PYTHONHASHSEED" not in os.environ:
        transfer.kv_connector_extra_config["lmcache.pre_caching_hash_algorithm"] = "sha256_cbor"
        logger.info("LMCache hashes with sha256_cbor: Python's hash differs between processes.")
