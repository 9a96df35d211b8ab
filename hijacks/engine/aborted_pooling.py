from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import EngineCoreOutput, OutputProcessor

hijack = Hijack(
    "aborted_pooling",
    summary="Answers 503 to an embedding that a sleep, a pause or a shutdown has aborted.",
    reason="vLLM takes the aborted request for a generating one, and fails an assertion that ends "
    "the server.",
    retire_when="vLLM's output processor handles a pooling request that ends with no result.",
)
_PROCESSOR = "vllm.v1.engine.output_processor:OutputProcessor"
hijack.relies_on(f"{_PROCESSOR}.request_states")


@hijack.around(
    f"{_PROCESSOR}.process_outputs",
    signature="(self, engine_core_outputs, engine_core_timestamp=..., iteration_stats=...)",
)
def process_outputs(
    proceed: Proceed, processor: OutputProcessor, *, engine_core_outputs: list[EngineCoreOutput]
) -> object:
    from hw_plugin.features.embeddings import aborted_pooling

    aborted_pooling.explain(processor, engine_core_outputs)
    return proceed()
