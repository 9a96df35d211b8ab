from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "ray_executor",
    summary="Lets vLLM's Ray executor place ranks by CPU, spread over the cluster's hosts.",
    reason="vLLM asks Ray for each rank's accelerator, and packs ranks, which would put them all "
    "on the first host with enough cores.",
    retire_when="vLLM's Ray executor takes its resources, strategy and actor from the platform.",
    requires=["ray"],
)

_EXECUTOR = "vllm.v1.executor.ray_executor_v2:RayExecutorV2"


@hijack.wraps(f"{_EXECUTOR}._get_actor_resource_kwargs", signature="()")
def actor_resources(wrapped: Any, executor: Any, args: Any, kwargs: Any) -> dict[str, int]:
    return {"num_gpus": 0}  # Its bundle has already reserved a CPU.


@hijack.wraps(f"{_EXECUTOR}._init_executor", signature="(self)")
def init_executor(wrapped: Any, executor: Any, args: Any, kwargs: Any) -> None:
    import wrapt
    from vllm.v1.executor.ray_executor_v2 import RayWorkerProc

    from hw_plugin.parallel.ray_worker import HwRayWorkerProc

    @wrapt.transient_function_wrapper("ray.util", "placement_group")
    def spread(place: Any, _: None, args: Any, kwargs: Any) -> Any:
        return place(*args, **kwargs | {"strategy": "SPREAD"})

    # An actor is asked for its devices before it loads any plugin, so it needs a class of ours.
    @wrapt.transient_function_wrapper("ray", "remote")
    def our_actor(remote: Any, _: None, args: Any, kwargs: Any) -> Any:
        return remote(*(HwRayWorkerProc if arg is RayWorkerProc else arg for arg in args), **kwargs)

    spread(our_actor(wrapped))()
