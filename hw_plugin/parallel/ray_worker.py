"""vLLM's Ray actor, on a host with no accelerator."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray
import wrapt
from vllm.v1.executor.ray_executor_v2 import RayWorkerProc


class HwRayWorkerProc(RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        # Each rank counts as one device, and so learns how many share its host.
        return ray.get_runtime_context().get_node_id(), [cast(int, self._init_kwargs["rank"])]


@contextmanager
def spread_over_hosts() -> Iterator[None]:
    def spread(place: Callable[..., object], _: None, args: Any, kwargs: Any) -> object:
        return place(*args, **kwargs | {"strategy": "SPREAD"})

    # An actor is asked for its devices before it loads any plugin, so it needs a class of ours.
    def our_actor(remote: Callable[..., object], _: None, args: Any, kwargs: Any) -> object:
        return remote(*(HwRayWorkerProc if arg is RayWorkerProc else arg for arg in args), **kwargs)

    with (
        wrapt.scoped_function_wrapper("ray.util", "placement_group", spread),
        wrapt.scoped_function_wrapper("ray", "remote", our_actor),
    ):
        yield
