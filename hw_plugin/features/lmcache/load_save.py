"""LMCache's adapter within a step: all loads before the forward pass, and all saves after it.

A replayed graph calls no hook between layers. Whatever fails here is recomputed or left unsaved.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

from hw_plugin import Refusal, logger
from hw_plugin.features.lmcache import keys
from hw_plugin.parallel.consensus import on_any_rank

if TYPE_CHECKING:
    from lmcache.inprocess.integration.vllm.vllm_v1_adapter import LMCacheConnectorV1Impl, ReqMeta
    from vllm.v1.core.sched.output import SchedulerOutput


# The adapter's save_kv_layer does its work only while this is set.
saving: ContextVar[bool] = ContextVar("saving", default=False)


def check_started(adapter: LMCacheConnectorV1Impl) -> None:
    manager = adapter._manager
    if manager._init_failed:
        cause = manager._init_failed_reason.strip().splitlines()[-1]
        raise Refusal(f"LMCache did not start: {cause}. Mend its configuration, or drop it.")
    adapter.lmcache_engine.gpu_connector.layers(list(adapter.kv_caches.values()))


def plan(adapter: LMCacheConnectorV1Impl, step: SchedulerOutput, build: Callable[..., Any]) -> Any:
    """Returns the scheduler's plan of what workers load and save, under each request's keys."""
    # The adapter asks which of these have resumed, which vLLM no longer says: none has.
    old = step.scheduled_cached_reqs
    running: Any = SimpleNamespace(
        req_ids=old.req_ids, new_block_ids=old.new_block_ids, resumed_req_ids=()
    )
    metadata = build(scheduler_output=dataclasses.replace(step, scheduled_cached_reqs=running))
    for meta in metadata.requests:
        request = adapter._unfinished_requests[meta.req_id]
        meta.request_configs = keys.with_salt(meta.request_configs, request)
    return metadata


def _attempt(what: str, function: Callable[[], Any]) -> None:
    try:
        function()
    except Exception as error:
        logger.warning("LMCache failed to %s: %r", what, error)


def _missing_blocks(
    adapter: LMCacheConnectorV1Impl, request: ReqMeta, restored: torch.Tensor
) -> set[int]:
    spec = request.load_spec
    wanted = request.slot_mapping[spec.vllm_cached_tokens : spec.lmcache_cached_tokens]
    return set((wanted[~torch.isin(wanted, restored)] // adapter._block_size).tolist())


def load(adapter: LMCacheConnectorV1Impl, start: Callable[[], None]) -> None:
    requests = adapter._parent._get_connector_metadata().requests
    loading = [request for request in requests if request.load_spec and request.load_spec.can_load]
    if not loading:
        return start()
    connector = adapter.lmcache_engine.gpu_connector
    connector.restored[:], connector.has_met_damage = [torch.empty(0, dtype=torch.int64)], False
    _attempt("load", start)
    layerwise, adapter.layerwise_retrievers = adapter.layerwise_retrievers, []
    for retriever in layerwise:
        _attempt("load a layer", lambda: list(retriever))  # noqa: B023
    # By what was really written: LMCache does not report a layerwise load that fell short.
    slots = torch.cat(connector.restored)
    missing = set().union(*(_missing_blocks(adapter, request, slots) for request in loading))
    adapter._invalid_block_ids |= missing
    if on_any_rank({"missing": bool(missing)}):
        logger.warning("LMCache has lost KV that it counted as a hit, so it is computed again.")
        # This step computes on the gap, and what it computes must not be stored.
        _save_nothing(adapter)
    if connector.has_met_damage:
        for request in loading:
            _attempt("remove a damaged entry", partial(_remove_unread, adapter, request, slots))


def _remove_unread(
    adapter: LMCacheConnectorV1Impl, request: ReqMeta, restored: torch.Tensor
) -> None:
    """Removes the entries that failed to load, since LMCache never overwrites a damaged one."""
    engine, spec = adapter.lmcache_engine, request.load_spec
    tokens = request.token_ids[: spec.lmcache_cached_tokens]
    chunks = engine.token_database.process_tokens(tokens, request_configs=request.request_configs)
    for start, end, key in chunks:
        wanted = request.slot_mapping[max(start, spec.vllm_cached_tokens) : end]
        if not torch.isin(wanted, restored).all():
            for part in key.split_layers(engine.num_layers) if engine.use_layerwise else [key]:
                engine.storage_manager.remove(part)


def _save_nothing(adapter: LMCacheConnectorV1Impl) -> None:
    metadata = adapter._parent._get_connector_metadata()
    for request in metadata.requests:
        adapter.lmcache_engine.lookup_unpin(request.req_id)
    adapter._parent.bind_connector_metadata(type(metadata)())


def running_adapter() -> Any:
    """Returns this worker's LMCache adapter, or None if its connector is not LMCache."""
    return getattr(has_kv_transfer_group() and get_kv_transfer_group(), "_lmcache_engine", None)


def discard_step() -> None:
    """Keeps the running step's KV out of LMCache, if that is the connector."""
    if (adapter := running_adapter()) and adapter._parent._connector_metadata:
        _save_nothing(adapter)


def save(adapter: LMCacheConnectorV1Impl, finish: Callable[[], None]) -> None:
    def all_layers() -> None:
        if adapter.use_layerwise and adapter._parent._get_connector_metadata().requests:
            for name, cache in adapter.kv_caches.items():
                adapter.save_kv_layer(name, cache, None)
        finish()

    token = saving.set(True)
    _attempt("save", all_layers)
    saving.reset(token)
    adapter._layerwise_save_storers.clear()


def options_for(slots: torch.Tensor) -> dict[str, Any] | None:
    """Returns the request_configs, with the salt, of this step's request that has these slots."""
    requests = running_adapter()._parent._get_connector_metadata().requests
    (owner,) = (r for r in requests if r.slot_mapping.data_ptr() == slots.data_ptr())
    return owner.request_configs
