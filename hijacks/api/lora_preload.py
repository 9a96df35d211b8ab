from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.llm_engine import LLMEngine

hijack = Hijack(
    "lora_preload",
    summary="Loads an offline request's LoRA adapter as it arrives, so that a bad one fails alone.",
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
            engine.engine_core.add_lora(lora_request)
        except Exception:
            engine._lora_adapters = known  # Its id stays free for a corrected request.
            raise
