import functools

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.features.orphans import end_with_parent

hijack = Hijack(
    "orphans",
    summary="Ends every process of a server within seconds of its parent's death.",
    reason="After SIGKILL of the server, its engines and workers live on, with their memory and "
    "their files in /dev/shm.",
    retire_when="vLLM's engines and API servers watch their parent.",
)


def _end_at_once(config: VllmConfig) -> None:
    config.shutdown_timeout = 0


# A forked engine has the hijacks before it waits for its parent's handshake, a spawned one after.
@hijack.around(
    "vllm.v1.engine.core:EngineCoreProc.__init__",
    signature="(self, vllm_config, local_client, handshake_address, executor_class, collect_stats, "
    "client_handshake_address=..., tensor_queue=..., *, engine_index=...)",
)
@hijack.around("vllm.v1.executor.abstract:Executor.__init__", signature="(self, vllm_config)")
def init_engine(proceed: Proceed, *, vllm_config: VllmConfig) -> None:
    end_with_parent("EngineCore", functools.partial(_end_at_once, vllm_config))
    proceed()


@hijack.around("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", signature="(self)")
def init_device(proceed: Proceed) -> None:
    end_with_parent("VllmWorker")  # vLLM's own watch begins only once the model has loaded.
    proceed()


@hijack.around(
    "vllm.v1.engine.coordinator:DPCoordinatorProc.__init__",
    signature="(self, engine_count, min_stats_update_interval_ms=..., "
    "enable_wave_coordination=...)",
)
def init_coordinator(proceed: Proceed) -> None:
    end_with_parent("VLLM_DP_Coordinator")
    proceed()


@hijack.around(
    f"{shared.CLIENTS}:MPClient.__init__",
    signature="(self, asyncio_mode, vllm_config, executor_class, collect_stats, "
    "client_addresses=..., renderer=...)",
)
def init_client(proceed: Proceed, *, vllm_config: VllmConfig) -> None:
    # An API server waits in here for as long as its engines take to load the model.
    names = "ApiServer", "APIServer_DPRank"
    end_with_parent(names, functools.partial(_end_at_once, vllm_config))
    proceed()
