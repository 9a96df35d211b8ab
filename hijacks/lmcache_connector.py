import dataclasses
import importlib
import os
import sys
from types import SimpleNamespace
from typing import Any

from hijacks import _clients
from hijacks.registry import Hijack

hijack = Hijack(
    "lmcache_connector",
    summary="Gives LMCache connectors for our paged cache, keeps its keys apart by weights and by "
    "`cache_salt`, and recomputes what it fails to load.",
    reason="LMCache's factory has no connector for cpu, vLLM imports its adapter from a path that "
    "is gone, and that adapter needs hooks between layers, which a replayed graph does not call.",
    retire_when="LMCache lets a plugin register a connector, and vLLM finds its adapter.",
    requires=["lmcache"],
)

_ADAPTER = "lmcache.inprocess.integration.vllm.vllm_v1_adapter"
_DISK = "lmcache.inprocess.v1.storage_backend.local_disk_backend:LocalDiskBackend"
_ENGINE = "lmcache.inprocess.v1.cache_engine:LMCacheEngine"
_IMPL = f"{_ADAPTER}:LMCacheConnectorV1Impl"


@hijack.wraps(
    "lmcache.inprocess.v1.gpu_connector:CreateGPUConnector",
    signature="(config, metadata, engine, layout_hints=...)",
)
def create_connector(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
    import lmcache
    from lmcache.utils import EngineType

    from hw_plugin.lmcache import connectors

    def create(config: Any, metadata: Any, engine: Any, layout_hints: Any = None) -> Any:
        if engine == EngineType.VLLM and lmcache.torch_device_type == "cpu":
            return connectors.create(config, metadata, layout_hints)
        return wrapped(*args, **kwargs)

    return create(*args, **kwargs)


@hijack.wraps(
    "vllm.distributed.kv_transfer.kv_connector.v1.lmcache_connector:LMCacheConnectorV1.__init__",
    signature="(self, vllm_config, role, kv_cache_config)",
)
def init_connector(wrapped: Any, connector: Any, args: Any, kwargs: Any) -> None:
    sys.modules.setdefault(_ADAPTER.replace(".inprocess", ""), importlib.import_module(_ADAPTER))
    wrapped(*args, **kwargs)


@hijack.wraps(f"{_IMPL}.register_kv_caches", signature="(self, kv_caches)")
def register_kv_caches(wrapped: Any, adapter: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin.lmcache import step

    wrapped(*args, **kwargs)
    step.check_started(adapter)


@hijack.wraps(f"{_IMPL}.start_load_kv", signature="(self, forward_context, **kwargs)")
def start_load_kv(wrapped: Any, adapter: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin.lmcache import step

    step.load(adapter, lambda: wrapped(*args, **kwargs))


@hijack.wraps(
    f"{_IMPL}.save_kv_layer", signature="(self, layer_name, kv_layer, attn_metadata, **kwargs)"
)
def save_kv_layer(wrapped: Any, adapter: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin.lmcache import step

    if step.saving.get():
        wrapped(*args, **kwargs)


@hijack.wraps(f"{_IMPL}.wait_for_save", signature="(self)")
def wait_for_save(wrapped: Any, adapter: Any, args: Any, kwargs: Any) -> None:
    from hw_plugin.lmcache import step

    step.save(adapter, wrapped)


@hijack.wraps(f"{_IMPL}.build_connector_meta", signature="(self, scheduler_output)")
def build_connector_meta(wrapped: Any, adapter: Any, args: Any, kwargs: Any) -> Any:
    from hw_plugin.lmcache import keys

    step = _clients.scheduler_output(*args, **kwargs)
    # The adapter asks which of these have resumed, which vLLM no longer says: none has.
    old = step.scheduled_cached_reqs
    running = SimpleNamespace(
        req_ids=old.req_ids, new_block_ids=old.new_block_ids, resumed_req_ids=()
    )
    metadata = wrapped(dataclasses.replace(step, scheduled_cached_reqs=running))
    for meta in metadata.requests:
        request = adapter._unfinished_requests[meta.req_id]
        meta.request_configs = keys.with_salt(meta.request_configs, request)
    return metadata


@hijack.wraps(
    f"{_IMPL}.get_num_new_matched_tokens", signature="(self, request, num_computed_tokens)"
)
def get_num_new_matched_tokens(wrapped: Any, adapter: Any, args: Any, kwargs: Any) -> Any:
    from hw_plugin.lmcache import keys

    token = keys.looked_up.set(args[0] if args else kwargs["request"])
    try:
        return wrapped(*args, **kwargs)
    finally:
        keys.looked_up.reset(token)


@hijack.wraps(f"{_ADAPTER}:extract_request_configs", signature="(sampling_params)")
def extract_request_configs(wrapped: Any, _: None, args: Any, kwargs: Any) -> Any:
    from hw_plugin.lmcache import keys

    options, request = wrapped(*args, **kwargs), keys.looked_up.get()
    return keys.with_salt(options, request) if request else options


@hijack.wraps(
    f"{_ADAPTER}:RequestTracker.from_new_request",
    signature="(lmcache_config, new_request, num_tokens_to_compute, lmcache_cached_tokens, "
    "skip_save)",
)
def track_request(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    tracker = wrapped(*args, **kwargs)
    # A preempted request comes back as a new one, and its hit may reach past its prompt.
    tracker.token_ids = args[1].prefill_token_ids[: args[2]]
    return tracker


@hijack.wraps(f"{_DISK}.read_file", signature="(self, key, buffer, path)")
def read_file(wrapped: Any, backend: Any, args: Any, kwargs: Any) -> None:
    key, buffer, path = args
    wrapped(*args)
    # LMCache would pass on whatever the buffer held before.
    if not os.path.isfile(path) or os.path.getsize(path) < len(buffer):
        backend.dict.pop(key, None)
        raise OSError(f"{path} is missing or cut short")


@hijack.wraps(
    f"{_DISK}.batched_get_non_blocking",
    signature="async (self, lookup_id, keys, transfer_spec=...)",
)
async def get_from_disk(wrapped: Any, backend: Any, args: Any, kwargs: Any) -> Any:
    buffers = await wrapped(*args, **kwargs)
    if len(buffers) == len(args[1] if len(args) > 1 else kwargs["keys"]):
        return buffers
    # Out of memory to read into, LMCache returns unread buffers, and keeps its lock for ever.
    backend.disk_lock.release()
    for buffer in buffers:
        buffer.unpin()
        buffer.ref_count_down()
    return []


@hijack.wraps(f"{_ENGINE}.store_layer", signature="(self, tokens, mask=..., **kwargs)")
@hijack.wraps(f"{_ENGINE}.retrieve_layer", signature="(self, tokens, mask=..., **kwargs)")
def by_layer(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> Any:
    from hw_plugin.lmcache import step

    # The adapter passes a request's tags to every call but these two.
    if step.running_adapter():
        kwargs = kwargs | {"request_configs": step.options_for(kwargs["slot_mapping"])}
    return wrapped(*args, **kwargs)
