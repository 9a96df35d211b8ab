from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import AsyncLLM

hijack = Hijack(
    "stops_in_reasoning",
    summary="Applies a chat's `stop` strings to the answer alone.",
    reason="vLLM looks for them in the reasoning too, and then ends the reply with no answer.",
    retire_when="vLLM leaves reasoning out of its search.",
)
_DETOKENIZER = "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer"
hijack.relies_on(
    f"{_DETOKENIZER}.decode_next",
    f"{_DETOKENIZER}.min_tokens",
    "vllm.v1.engine.output_processor:OutputProcessor.request_states",
)


@hijack.around(
    "vllm.v1.engine.async_llm:AsyncLLM.__init__",
    signature="(self, vllm_config, executor_class, log_stats, usage_context=..., mm_registry=..., "
    "log_requests=..., start_engine_loop=..., stat_loggers=..., aggregate_engine_logging=..., "
    "client_addresses=..., client_count=..., client_index=..., profiler=...)",
)
def start(proceed: Proceed, llm: AsyncLLM) -> None:
    proceed()
    if llm.vllm_config.structured_outputs_config.reasoning_parser:
        from hw_plugin.features.chat import stops

        stops.install(llm.output_processor, llm.vllm_config)
