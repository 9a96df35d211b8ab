"""Keeps each module that has moved importable at its old path, as the very same module."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# The old path and the new one, both inside hw_plugin.
MOVED = {
    "activation": "config.activation",
    "attention": "layers.attention",
    "block_tables": "worker.block_tables",
    "disagg": "connectors.nixl",
    "disagg.client": "serving.proxy_client",
    "disagg.polling": "connectors.nixl.polling",
    "disagg.push_watch": "connectors.nixl.push_watch",
    "disagg.ranks": "serving.rank_routing",
    "disagg.withdrawal": "connectors.nixl.withdrawal",
    "embedding_dtype": "config.embedding_dtype",
    "encoder": "connectors.encoder",
    "encoder.entry": "connectors.encoder.entry",
    "encoder.failures": "connectors.encoder.failures",
    "encoder.only": "connectors.encoder.encoder_only",
    "encoder.options": "connectors.encoder.options",
    "encoder.stats": "connectors.encoder.stats",
    "encoder.step": "connectors.encoder.runner_mixin",
    "encoder.store": "connectors.encoder.store",
    "encoder.store_connector": "connectors.encoder.store_connector",
    "extensions": "worker.extensions",
    "failed_requests": "serving.failed_requests",
    "kv_cache": "worker.kv_cache",
    "lmcache": "connectors.lmcache",
    "lmcache.connectors": "connectors.lmcache.kv_copy",
    "lmcache.features": "connectors.lmcache.feature",
    "lmcache.step": "connectors.lmcache.load_save",
    "lost_adapters": "serving.lost_adapters",
    "machine": "native.machine",
    "model_runner": "worker.model_runner",
    "parallel.agreement": "parallel.consensus",
    "parallel.board": "parallel.shared_buffer",
    "parallel.lockstep": "parallel.expert_parallel",
    "parallel.split": "parallel.microbatches",
    "parallel.turns": "parallel.interleave",
    "placement": "host.placement",
    "quantization.records": "quantization.sources",
    "quantization.schemes": "quantization.feature",
    "request_limits": "serving.request_limits",
    "sampler": "worker.sampler",
    "settings": "config.settings",
    "slow_paths": "config.slow_paths",
    "support": "worker.support",
}
_PREFIX = "hw_plugin."


class MovedModules(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        has_moved = fullname.startswith(_PREFIX) and fullname.removeprefix(_PREFIX) in MOVED
        return ModuleSpec(fullname, self) if has_moved else None

    def exec_module(self, module: ModuleType) -> None:
        # The import statement returns whatever it then finds in sys.modules.
        new_name = _PREFIX + MOVED[module.__name__.removeprefix(_PREFIX)]
        sys.modules[module.__name__] = importlib.import_module(new_name)
