"""The prompt cache's part in a worker: its identity, which is all that its KV depends on.

What depends on the request is covered by vLLM's hash of a block.
"""

import json
from importlib import metadata
from pathlib import Path
from typing import Any

from blake3 import blake3
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.core.sched.output import SchedulerOutput

import hw_plugin
from hw_plugin.config.units import size
from hw_plugin.connectors import identity, weights_identity
from hw_plugin.connectors.identity_fields import Reach
from hw_plugin.features.prompt_cache import options
from hw_plugin.hooks.worker import WorkerHooks
from hw_plugin.layers.linear import PackedWeight
from hw_plugin.native import library


def _arithmetic() -> list[str]:
    """Returns a digest of our code, the libraries' versions and the instruction set.

    A version number that had to be raised by hand would be forgotten.
    """
    root = Path(hw_plugin.__file__).parent
    ours = weights_identity.of_files(sorted([*root.rglob("*.py"), *root.rglob("*.so")]))
    return [ours, *map(metadata.version, ("vllm", "torch", "transformers")), library.chosen_isa()]


class PromptCacheWorker(WorkerHooks):
    def prepare(self) -> None:
        self._arithmetic = _arithmetic()

    def cache_ready(self) -> None:
        self._connector: Any = get_kv_transfer_group().connector_worker  # type: ignore[attr-defined]
        self.weights_changed(from_checkpoint=True)

    def weights_changed(self, from_checkpoint: bool) -> None:
        layout = self._connector.spec.config
        own = identity.of(self.runner.vllm_config).digest(Reach.BITS)
        packed = (x for x in self.runner.model.parameters() if isinstance(x, PackedWeight))
        formats = sorted({part.packed.format.name for weight in packed for part in weight.parts})
        factors = [self._arithmetic, own, formats, layout.groups, layout.cache]
        text = json.dumps(factors, default=repr)
        self._connector.worker.identity = blake3(text.encode()).hexdigest(16)

    def before_step(self, step: SchedulerOutput) -> None:
        # An engine that polled for a load would keep Python's lock from the threads that read.
        if not step.total_num_scheduled_tokens:
            self._connector.worker.wait_for_a_load(seconds=0.02)

    def summary(self) -> dict[str, str]:
        saved = options(self.runner.vllm_config)
        cap = size(saved["max_bytes"]) if saved["max_bytes"] else "half of the disk's room"
        return {"prompts": f"kept in {saved['root_dir']}, up to {cap}"}

    def prompt_cache_identity(self) -> str:
        return self._connector.worker.identity
