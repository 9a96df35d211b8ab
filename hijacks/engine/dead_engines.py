from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members
from hw_plugin.config.vllm_types import AsyncMPClient, SyncMPClient

hijack = Hijack(
    "dead_engines",
    summary="Raises `EngineDeadError` in every call that was waiting for an engine when it died.",
    reason="vLLM never ends a utility call such as `sleep` that has lost its engine, nor an "
    "offline `generate` whose engine was killed.",
    retire_when="vLLM's clients fail their pending calls.",
)
_SYNC, _ASYNC = f"{shared.CLIENTS}:SyncMPClient", f"{shared.CLIENTS}:AsyncMPClient"
hijack.relies_on(
    *members(_SYNC, "output_queue_thread outputs_queue utility_results"),
    f"{_ASYNC}._ensure_output_queue_task",
    f"{shared.CLIENTS}:BackgroundResources.output_queue_task",
)


@hijack.around(
    f"{_SYNC}.__init__",
    signature="(self, vllm_config, executor_class, collect_stats, renderer=...)",
)
def make_client(proceed: Proceed, client: SyncMPClient) -> None:
    from hw_plugin.features import dead_engines

    proceed()
    dead_engines.watch(client)


@hijack.around(f"{_ASYNC}._call_utility_async", signature="async (self, method, *args, engine)")
async def call_utility(proceed: Proceed, client: AsyncMPClient) -> object:
    from hw_plugin.features import dead_engines

    with dead_engines.watching(client):
        return await proceed()
