from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "lora_preload",
    summary="Loads an offline request's LoRA adapter as it arrives, so that a bad one fails alone.",
    reason="`vllm.LLM` first reads an adapter in the middle of a step, where a wrong path or rank "
    "ends the engine. Only the server reads it beforehand.",
    retire_when="`LLMEngine.add_request` checks a new adapter.",
)


@hijack.wraps(
    "vllm.v1.engine.llm_engine:LLMEngine._register_lora", signature="(self, lora_request)"
)
def register_lora(wrapped: Any, engine: Any, args: Any, kwargs: Any) -> None:
    known = dict(engine._lora_adapters)
    wrapped(*args, **kwargs)
    if engine._lora_adapters != known:
        try:
            engine.engine_core.add_lora(*args, **kwargs)
        except Exception:
            engine._lora_adapters = known  # Its id stays free for a corrected request.
            raise
