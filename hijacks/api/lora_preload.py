from typing import Any

from hijacks.registry import Hijack, Proceed
from hw_plugin import Refusal
from hw_plugin.config.vllm_types import LLMEngine, LoRARequest
from hw_plugin.startup import adapters

hijack = Hijack(
    "lora_preload",
    summary="Loads an offline request's LoRA adapter as it arrives, so that a bad one fails alone, "
    "and says why a GGUF file is no adapter.",
    reason="`vllm.LLM` first reads an adapter in the middle of a step, where a wrong path or rank "
    "ends the engine. Only the server reads it beforehand.",
    retire_when="`LLMEngine.add_request` checks a new adapter.",
    dispensable=True,
)


_ENGINE = "vllm.v1.engine.llm_engine:LLMEngine"
hijack.relies_on(f"{_ENGINE}._lora_adapters")


@hijack.around(f"{_ENGINE}._register_lora", signature="(self, lora_request)")
def register_lora(proceed: Proceed, engine: LLMEngine, *, lora_request: LoRARequest) -> None:
    known = dict(engine._lora_adapters)
    proceed()
    if engine._lora_adapters != known:
        try:
            adapters.check_format(lora_request.lora_name, lora_request.lora_path)
            engine.engine_core.add_lora(lora_request)
        except Exception:
            engine._lora_adapters = known  # Its id stays free for a corrected request.
            raise


@hijack.around(
    "vllm.entrypoints.openai.models.serving:OpenAIServingModels.load_lora_adapter",
    signature="async (self, request, base_model_name=...)",
)
async def load_adapter(proceed: Proceed, *, request: Any) -> object:
    from vllm.entrypoints.serve import create_error_response

    try:
        if request.lora_path:  # vLLM answers for a request that has none.
            adapters.check_format(request.lora_name, request.lora_path)
    except (Refusal, OSError) as refusal:
        return create_error_response(str(refusal))
    return await proceed()
