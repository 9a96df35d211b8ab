"""LMCache's part in the worker: the weights' tag, and which blocks a request keeps."""

from dataclasses import replace

from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from hw_plugin.config.subclassing import extend
from hw_plugin.connectors import identity
from hw_plugin.connectors.identity_fields import Reach
from hw_plugin.features.lmcache import load_save
from hw_plugin.features.lmcache.keys import TaggedKeys
from hw_plugin.hooks.worker import Proceed, WorkerHooks


class LMCacheWorker(WorkerHooks):
    def cache_ready(self) -> None:
        self._keys = extend(load_save.running_adapter().lmcache_engine.token_database, TaggedKeys)
        self.weights_changed(from_checkpoint=True)

    def weights_changed(self, from_checkpoint: bool) -> None:
        self._keys.weights_tag = identity.of(self.runner.vllm_config).digest(Reach.KV)

    def after_forward(self) -> None:
        # Some request's KV is wrong, and LMCache is about to store this step's.
        if self.runner.errors.of_this_step or self.runner.encoder_failures:
            load_save.discard_step()

    def around_get_kv_cache_layer_configs(self, proceed: Proceed) -> dict[str, KVCacheLayerConfig]:
        """Returns the layers set to keep every block, if all of them have sliding windows.

        LMCache stores a prompt from its start, and would take the null block for the KV of tokens
        that have left the window. vLLM does this itself if any layer attends in full.
        """
        layers = proceed()
        if not all(issubclass(each.manager_cls, SlidingWindowManager) for each in layers.values()):
            return layers
        whole = FullAttentionManager.config()
        return {name: replace(layer, manager_config=whole) for name, layer in layers.items()}
