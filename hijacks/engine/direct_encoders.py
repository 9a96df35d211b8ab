from types import SimpleNamespace
from typing import Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members
from hw_plugin.config.vllm_types import VllmConfig

hijack = Hijack(
    "direct_encoders",
    summary="Sends an encoder's requests from the client straight to the model, in batches.",
    reason="vLLM takes them through nine threads, a scheduler and a KV manager, which on a CPU "
    "takes several times as long as a short text's forward pass.",
    retire_when="vLLM has a short path for models with one step and no KV cache.",
    dispensable=True,
)
hijack.relies_on(
    *members("vllm.v1.engine.core:EngineCoreProc", "input_queue _handle_shutdown"),
    *members(shared.CORE, "is_sleeping get_weight_version"),
    *members(f"{shared.CLIENTS}:AsyncMPClient", "outputs_queue call_utility_async"),
    *members(f"{shared.CLIENTS}:SyncMPClient", "outputs_queue call_utility"),
    "vllm.v1.worker.cpu.model_states.encoder_only:EncoderOnlyModelState",
    *members("vllm.v1.pool.metadata:PoolingCursor", "partial_prefill finished_mask"),
    "vllm.forward_context:override_forward_context",
    f"{shared.OFFLINE_POOLING}._executor",
)
hijack.adds(shared.CORE, name="connect_direct_client")(
    shared.delegate("hw_plugin.features.direct.engine", "connect")
)


@hijack.around(
    f"{shared.CLIENTS}:SyncMPClient.__init__",
    signature="(self, vllm_config, executor_class, collect_stats, renderer=...)",
    outside="dead_engines",
)
@hijack.around(
    f"{shared.CLIENTS}:AsyncMPClient.__init__",
    signature="(self, vllm_config, executor_class, collect_stats, client_addresses=..., "
    "client_count=..., client_index=..., renderer=...)",
)
def make_client(
    proceed: Proceed, client: object, *, vllm_config: VllmConfig, collect_stats: bool
) -> None:
    from hw_plugin.features.direct.client import attach

    proceed()
    attach(client, vllm_config, collect_stats)


@hijack.around(shared.RUN_POOLING, signature=shared.RUN_POOLING_SIGNATURE, outside="long_inputs")
def run_pooling(proceed: Proceed, llm: Any, *, num_requests: int) -> object:
    # Handing one text to the tokenizer's thread takes longer than tokenizing it.
    threads = llm._executor
    llm._executor = SimpleNamespace(map=map) if num_requests == 1 else threads
    try:
        return proceed()
    finally:
        llm._executor = threads
