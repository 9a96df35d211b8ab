"""What vLLM's OffloadingConnector builds, in the scheduler and in each worker."""

from pathlib import Path

from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingSpec

from hw_plugin.features.prompt_cache import KEPT_OPTIONS
from hw_plugin.features.prompt_cache.folder import Folder
from hw_plugin.features.prompt_cache.manager import Manager
from hw_plugin.features.prompt_cache.transfers import Transfers


class PromptCacheSpec(OffloadingSpec):
    extra_config_keys = frozenset({"root_dir", "max_bytes", *KEPT_OPTIONS})

    def get_manager(self) -> Manager:
        return Manager(Path(self.extra_config["root_dir"]))

    def get_worker(self, kv_caches: CanonicalKVCaches) -> Transfers:
        folder = Folder(Path(self.extra_config["root_dir"]), self.extra_config["max_bytes"])
        return Transfers(folder, self.config.parallel.rank % self.config.parallel.world_size)
