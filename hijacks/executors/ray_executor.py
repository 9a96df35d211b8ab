from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members

hijack = Hijack(
    "ray_executor",
    summary="Lets vLLM's Ray executor place ranks by CPU, spread over the cluster's hosts.",
    reason="vLLM asks Ray for each rank's accelerator, and packs ranks, which would put them all "
    "on the first host with enough cores.",
    retire_when="vLLM's Ray executor takes its resources, strategy and actor from the platform.",
    requires=["ray"],
    dispensable=True,
)


_MODULE = "vllm.v1.executor.ray_executor_v2"
hijack.relies_on(*members(f"{_MODULE}:RayWorkerProc", "_init_kwargs get_node_and_physical_gpu_ids"))


@hijack.around(f"{_MODULE}:RayExecutorV2._get_actor_resource_kwargs", signature="()", replaces=True)
def actor_resources(_: Proceed) -> dict[str, int]:
    return {"num_gpus": 0}  # Its bundle has already reserved a CPU.


@hijack.around(f"{_MODULE}:RayExecutorV2._init_executor", signature="(self)")
def init_executor(proceed: Proceed) -> None:
    from hw_plugin.parallel import ray_worker

    with ray_worker.spread_over_hosts():
        proceed()
