"""The prompt cache on disk, as a backend of vLLM's OffloadingConnector.

Our variables turn it on, and so do vLLM's flags for offloading.
"""

from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from hw_plugin.config import settings
from hw_plugin.config.features import Feature, Rule, refuse
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.connectors.feature import OFFLOADED_BYTES, OFFLOADING_CONNECTOR, kv_connector

SPEC = "PromptCacheSpec"
_SPECS = "CPUOffloadingSpec", "FSOffloadingSpec", "TieringOffloadingSpec"
# Of vLLM's options, those that change what is stored. The rest tune its own backends.
KEPT_OPTIONS = "access_mode", "offload_prompt_only", "self_describing_kv_events"


def _logger() -> Any:
    from vllm.logger import init_logger

    return init_logger("vllm.hw_plugin")


def options(config: VllmConfig) -> dict[str, Any]:
    transfer = config.kv_transfer_config
    is_offloading = transfer and transfer.kv_connector == OFFLOADING_CONNECTOR
    return transfer.kv_connector_extra_config if transfer and is_offloading else {}


def _take_vllms_flags(config: VllmConfig) -> tuple[str | None, dict[str, Any]]:
    """Clears vLLM's offloading flags, and returns their folder and the options that still apply."""
    cache, given = config.cache_config, dict(options(config))
    tiers = given.pop("secondary_tiers", None) or []
    on_disk = [tier for tier in tiers if isinstance(tier, dict) and tier.get("type") == "fs"]
    folder = given.pop("root_dir", None) or (on_disk[0].get("root_dir") if on_disk else None)
    spec, size = given.pop("spec_name", _SPECS[0]), str(given.pop("cpu_bytes_to_use", 0))
    use_ours = "Set HW_PLUGIN_PROMPT_CACHE to a folder instead"
    by_lmcache = cache.kv_offloading_size and cache.kv_offloading_backend != "native"
    refuse(
        [
            (by_lmcache, "--kv-offloading-backend lmcache", "See docs/lmcache.md, or drop it"),
            (spec not in _SPECS, f"the offloading spec {spec}", use_ours),
            (len(tiers) > len(on_disk[:1]), "offloading to any tier but one folder", use_ours),
            (not folder and (on_disk or spec == _SPECS[1]), f"{spec} with no root_dir", use_ours),
            (not size.replace(".", "", 1).isdecimal(), f"cpu_bytes_to_use={size}", "Give bytes"),
        ]
    )
    if more := int((cache.kv_offloading_size or 0) * 2**30 or float(size)):
        assert isinstance(config.additional_config, dict)
        config.additional_config[OFFLOADED_BYTES] = more
    cache.kv_offloading_size = None
    if kv_connector(config) == OFFLOADING_CONNECTOR:
        config.kv_transfer_config = None
    if ignored := sorted(given.keys() - KEPT_OPTIONS):
        _logger().warning_once("These options of offloading are ignored: %s.", ", ".join(ignored))
    return folder, {name: given[name] for name in KEPT_OPTIONS if name in given}


def configure(config: VllmConfig) -> None:
    from vllm.config import KVTransferConfig

    model, cache = config.model_config, config.cache_config
    if model is None or PROMPT_CACHE.in_use(config):
        return
    named, kept = _take_vllms_flags(config)
    if not (
        folder := Path(str(named)).expanduser().absolute() if named else settings.prompt_cache()
    ):
        return
    if not cache.enable_prefix_caching or model.is_encoder_decoder:
        _logger().warning_once("The prompt cache is not used, since prefix caching is off.")
        return
    other = kv_connector(config)
    refuse([(other, f"the prompt cache beside {other}", "Unset HW_PLUGIN_PROMPT_CACHE")])
    ours = {"spec_name": SPEC, "root_dir": str(folder), "max_bytes": settings.prompt_cache_bytes()}
    config.kv_transfer_config = KVTransferConfig(
        kv_connector=OFFLOADING_CONNECTOR,
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        # A conversation's next prompt holds this answer.
        kv_connector_extra_config={"offload_prompt_only": False} | kept | ours,
    )
    # The other algorithms hash a pickle, or start from a random number.
    cache.prefix_caching_hash_algo = "sha256_cbor"


def _rules(config: VllmConfig) -> Iterator[Rule]:
    folder = Path(options(config)["root_dir"])
    yield folder.is_file(), f"a prompt cache in {folder}, which is a file", "Name a folder"
    # A policy of ours keeps the KV of a failed step out of the cache.
    chosen = config.scheduler_config
    if chosen.scheduler_cls:
        from vllm.v1.core.sched.scheduler import Scheduler

        is_foreign = not issubclass(chosen.get_scheduler_cls(), Scheduler)
        yield is_foreign, "the prompt cache with this --scheduler-cls", "Derive it from vLLM's"


def _add_prompt_cache(module: ModuleType) -> None:
    module.OffloadingSpecFactory.register_spec(SPEC, "hw_plugin.features.prompt_cache.spec", SPEC)


PROMPT_CACHE = Feature(
    "the prompt cache",
    lambda config: options(config).get("spec_name") == SPEC,
    relies_on=[
        "hw_plugin.features.prompt_cache.spec",
        "vllm.v1.kv_offload.fs.manager:FSOffloadingManager._remember",
        "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler:"
        "OffloadingConnectorScheduler._current_batch_write_candidate_block_ids",
    ],
    rules=_rules,
    needs="prompt_cache",
    defaults=configure,
    on_import={"vllm.v1.kv_offload.factory": _add_prompt_cache},
    policies=[f"{__name__}.policy:PromptCachePolicy"],
    worker=[f"{__name__}.worker:PromptCacheWorker"],
)
