"""vLLM's Ray actor, on a host with no accelerator."""

from typing import cast

import ray
from vllm.v1.executor.ray_executor_v2 import RayWorkerProc


class HwRayWorkerProc(RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        # Each rank counts as one device, and so learns how many share its host.
        return ray.get_runtime_context().get_node_id(), [cast(int, self._init_kwargs["rank"])]
