from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members

if TYPE_CHECKING:
    from lmcache.inprocess.integration.vllm.vllm_service_factory import VllmServiceFactory
    from lmcache.inprocess.integration.vllm.vllm_v1_adapter import LMCacheConnectorV1Impl
    from lmcache.inprocess.v1.config import LMCacheEngineConfig
    from lmcache.inprocess.v1.metadata import LMCacheMetadata
    from lmcache.inprocess.v1.storage_backend.local_disk_backend import LocalDiskBackend
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.request import Request

hijack = Hijack(
    "lmcache_connector",
    summary="Gives LMCache connectors for our paged cache, keeps its keys apart by weights, LoRA "
    "adapter and `cache_salt`, and recomputes what it fails to load or has damaged.",
    reason="LMCache's factory has no connector for cpu, vLLM imports its adapter from a path that "
    "is gone, and that adapter needs hooks between layers, which a replayed graph does not call.",
    retire_when="LMCache lets a plugin register a connector, and vLLM finds its adapter.",
    requires=["lmcache"],
    dispensable=True,
)


_ADAPTER = "lmcache.inprocess.integration.vllm.vllm_v1_adapter"
_DISK = "lmcache.inprocess.v1.storage_backend.local_disk_backend:LocalDiskBackend"
_ENGINE = "lmcache.inprocess.v1.cache_engine:LMCacheEngine"
_FACTORY = "lmcache.inprocess.integration.vllm.vllm_service_factory:VllmServiceFactory"
_IMPL = f"{_ADAPTER}:LMCacheConnectorV1Impl"
_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.lmcache_connector:LMCacheConnectorV1"

hijack.relies_on(
    *members(
        _IMPL,
        "_manager _parent _block_size _invalid_block_ids _layerwise_save_storers "
        "_unfinished_requests _apply_extra_config",
    ),
    *members(_CONNECTOR, "_lmcache_engine _connector_metadata _get_connector_metadata"),
    *members("lmcache.inprocess.v1.manager:LMCacheManager", "_init_failed _init_failed_reason"),
    "lmcache.inprocess.v1.token_database:TokenDatabase._make_key_by_hash",
)


@hijack.around(
    "lmcache.inprocess.v1.gpu_connector:CreateGPUConnector",
    signature="(config, metadata, engine, layout_hints=...)",
)
def create_connector(
    proceed: Proceed,
    *,
    config: LMCacheEngineConfig,
    metadata: LMCacheMetadata,
    engine: object,
    layout_hints: dict[str, str] | None,
) -> object:
    import lmcache
    from lmcache.utils import EngineType

    from hw_plugin.features.lmcache import kv_copy

    if engine == EngineType.VLLM and lmcache.torch_device_type == "cpu":
        return kv_copy.create(config, metadata, layout_hints)
    return proceed()


@hijack.around(f"{_FACTORY}.get_or_create_metadata", signature="(self)")
def describe_cache(proceed: Proceed, factory: VllmServiceFactory) -> LMCacheMetadata:
    from hw_plugin.config.model import has_eight_bits
    from hw_plugin.features.lmcache import kv_copy

    metadata = proceed()
    kv_copy.make_room(metadata, has_eight_bits(factory.vllm_config))
    return metadata


@hijack.around(f"{_CONNECTOR}.__init__", signature="(self, vllm_config, role, kv_cache_config)")
def init_connector(proceed: Proceed) -> None:
    sys.modules.setdefault(_ADAPTER.replace(".inprocess", ""), importlib.import_module(_ADAPTER))
    proceed()


hijack.joins(shared.adapter_loading)


@hijack.around(f"{_IMPL}.register_kv_caches", signature="(self, kv_caches)")
def register_kv_caches(proceed: Proceed, adapter: LMCacheConnectorV1Impl) -> None:
    from hw_plugin.features.lmcache import load_save

    proceed()
    load_save.check_started(adapter)


@hijack.around(f"{_IMPL}.start_load_kv", signature="(self, forward_context, **kwargs)")
def start_load_kv(proceed: Proceed, adapter: LMCacheConnectorV1Impl) -> None:
    from hw_plugin.features.lmcache import load_save

    load_save.load(adapter, proceed)


@hijack.around(
    f"{_IMPL}.save_kv_layer", signature="(self, layer_name, kv_layer, attn_metadata, **kwargs)"
)
def save_kv_layer(proceed: Proceed) -> None:
    from hw_plugin.features.lmcache import load_save

    if load_save.saving.get():
        proceed()


@hijack.around(f"{_IMPL}.wait_for_save", signature="(self)")
def wait_for_save(proceed: Proceed, adapter: LMCacheConnectorV1Impl) -> None:
    from hw_plugin.features.lmcache import load_save

    load_save.save(adapter, proceed)


@hijack.around(f"{_IMPL}.build_connector_meta", signature="(self, scheduler_output)")
def build_connector_meta(
    proceed: Proceed, adapter: LMCacheConnectorV1Impl, *, scheduler_output: SchedulerOutput
) -> object:
    from hw_plugin.features.lmcache import load_save

    return load_save.plan(adapter, scheduler_output, proceed)


@hijack.around(
    f"{_IMPL}.get_num_new_matched_tokens", signature="(self, request, num_computed_tokens)"
)
def get_num_new_matched_tokens(proceed: Proceed, *, request: Request) -> object:
    from hw_plugin.features.lmcache import keys

    token = keys.looked_up.set(request)
    try:
        return proceed()
    finally:
        keys.looked_up.reset(token)


@hijack.around(f"{_ADAPTER}:extract_request_configs", signature="(sampling_params)")
def extract_request_configs(proceed: Proceed) -> object:
    from hw_plugin.features.lmcache import keys

    options, request = proceed(), keys.looked_up.get()
    return keys.with_salt(options, request) if request else options


@hijack.around(
    f"{_ADAPTER}:RequestTracker.from_new_request",
    signature="(lmcache_config, new_request, num_tokens_to_compute, lmcache_cached_tokens, "
    "skip_save)",
)
def track_request(
    proceed: Proceed, *, new_request: NewRequestData, num_tokens_to_compute: int
) -> object:
    tracker = proceed()
    # A preempted request comes back as a new one, and its hit may reach past its prompt.
    tracker.token_ids = new_request.prefill_token_ids[:num_tokens_to_compute]
    return tracker


@hijack.around(f"{_DISK}.read_file", signature="(self, key, buffer, path)")
def read_file(
    proceed: Proceed, backend: LocalDiskBackend, *, key: object, buffer: memoryview, path: str
) -> None:
    from hw_plugin.features.lmcache import disk

    proceed()
    disk.check_whole(backend, key, path, len(buffer))


@hijack.around(
    f"{_DISK}.batched_get_non_blocking",
    signature="async (self, lookup_id, keys, transfer_spec=...)",
)
async def get_from_disk(
    proceed: Proceed, backend: LocalDiskBackend, *, keys: Sequence[object]
) -> object:
    from hw_plugin.features.lmcache import disk

    return disk.all_or_none(backend, await proceed(), len(keys))


@hijack.around(f"{_ENGINE}.store_layer", signature="(self, tokens, mask=..., **kwargs)")
@hijack.around(f"{_ENGINE}.retrieve_layer", signature="(self, tokens, mask=..., **kwargs)")
def by_layer(proceed: Proceed, *, kwargs: dict[str, Any]) -> object:
    from hw_plugin.features.lmcache import load_save

    if not load_save.running_adapter():
        return proceed()
    # The adapter passes a request's tags to every call but these two.
    return proceed(request_configs=load_save.options_for(kwargs["slot_mapping"]))
