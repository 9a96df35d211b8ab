"""The store, behind vLLM's interface for encoder-cache connectors."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.ec_transfer.ec_connector.base import (
    ECConnectorBase,
    ECConnectorMetadata,
    ECConnectorRole,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from hw_plugin import Refusal, logger
from hw_plugin.features.encoder import entry, options
from hw_plugin.features.encoder.stats import StoreMetrics, StoreStats
from hw_plugin.features.encoder.store import Store


@dataclass
class Loads(ECConnectorMetadata):
    identifiers: list[str]


class HwStoreConnector(ECConnectorBase):
    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        assert vllm_config.ec_transfer_config
        given = vllm_config.ec_transfer_config.ec_connector_extra_config
        self.store = Store(*options.parse(given))
        self._config = vllm_config
        self._hits: set[str] = set()
        self._loads: list[str] = []
        self._counts: Counter[str] = Counter()
        self._cache: dict[str, Tensor] = {}
        self._known: set[str] = set()  # What was in the cache before this step encoded anything.
        # Every tensor-parallel rank has the same outputs, so the first saves and counts for all.
        self._leads = role is ECConnectorRole.WORKER and get_tensor_model_parallel_rank() == 0
        if self._leads:
            self._open()
        if role is ECConnectorRole.SCHEDULER:
            self._key("")  # It reads the checkpoint, which no request should wait for.

    @cached_property
    def _deployment(self) -> dict[str, Any]:
        """The deployment's part of each key. Lazy, as a worker's model loads after this is made."""
        return entry.deployment(self._config)

    def _open(self) -> None:
        folder = self.store.root
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.X_OK | (os.W_OK if self.is_producer else 0)):
                raise PermissionError("permission denied")
            if self.is_producer:
                self.store.tidy()
        except OSError as error:
            raise Refusal(
                f"{options.CONNECTOR} cannot use {folder}: {error}. Choose another `path`."
            ) from error

    def _key(self, identifier: str) -> str:
        return entry.key_of(self._deployment, identifier)

    def _read(self, identifier: str, expected: bool) -> Tensor | None:
        key = self._key(identifier)
        try:
            return self.store.read(key)
        except (OSError, entry.Damaged, entry.OtherVersion) as error:
            damaged = isinstance(error, entry.Damaged)
            if expected or damaged:
                self._counts["damaged" if damaged else "missing"] += 1
                logger.warning("The entry %s is of no use: %s.", self.store.path(key), error)
            return None

    def has_cache_item(self, identifier: str) -> bool:
        """Whether the item is stored. The scheduler only finds the file; a worker verifies it."""
        if self.role is ECConnectorRole.WORKER:
            return self._read(identifier, expected=False) is not None
        if found := self.store.touch(self._key(identifier)):
            self._hits.add(identifier)
        return found

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        identifier = request.mm_features[index].identifier
        if self.is_consumer and identifier in self._hits:
            self._loads.append(identifier)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Loads:
        loads, self._loads, self._hits = self._loads, [], set()
        return Loads(loads)

    def _watch(self, encoder_cache: dict[str, Tensor]) -> None:
        self._cache, self._known = encoder_cache, set(encoder_cache)

    def start_save_caches(self, **kwargs: Any) -> None:
        self._watch(kwargs["encoder_cache"])

    def start_load_caches(self, encoder_cache: dict[str, Tensor], **kwargs: Any) -> None:
        for identifier in cast(Loads, self._get_connector_metadata()).identifiers:
            if identifier in encoder_cache:
                continue
            if (tensor := self._read(identifier, expected=True)) is not None:
                encoder_cache[identifier] = tensor
                self._counts["loaded"] += 1
        self._watch(encoder_cache)

    def save_caches(self, encoder_cache: dict[str, Tensor], mm_hash: str, **kwargs: Any) -> None:
        if not (self.is_producer and self._leads):
            return
        try:
            evicted = self.store.write(self._key(mm_hash), encoder_cache[mm_hash])
        except Exception:
            self._counts["save_failed"] += 1
            raise
        self._counts.update(saved=1, evicted=evicted)

    def get_ec_connector_stats(self) -> StoreStats | None:
        self._counts["encoded"] += len(self._cache.keys() - self._known)
        self._watch({})
        counts, self._counts = +self._counts, Counter()
        return StoreStats(dict(counts)) if counts and self._leads else None

    @classmethod
    def build_ec_connector_stats(cls, data: dict[str, Any] | None = None) -> StoreStats:
        return StoreStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> StoreMetrics:
        return StoreMetrics(*args, **kwargs)
