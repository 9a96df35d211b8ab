from __future__ import annotations

from typing import Any

from hijacks.registry import Hijack, Proceed

hijack = Hijack(
    "token_deltas",
    summary="Gives vLLM's older streaming parsers one token at a time.",
    reason="They lose parts of a call's arguments when tokens arrive together, as they do from a "
    "step of several passes, from speculation, and on a busy server.",
    retire_when="All of vLLM's parsers are built on its parser engine.",
)
_PARSER = "vllm.parser.abstract_parser:DelegatingParser"
hijack.relies_on("vllm.parser.abstract_parser:Parser._engine_based")


@hijack.around(
    f"{_PARSER}.parse_delta",
    signature="(self, delta_text, delta_token_ids, request, prompt_token_ids=..., *, finished)",
)
def parse_delta(
    proceed: Proceed, parser: Any, *, delta_text: str, delta_token_ids: list[int], finished: bool
) -> object:
    if parser._engine_based or len(delta_token_ids) < 2:
        return proceed()
    from hw_plugin.api.tool_use import deltas

    tokenizer = parser.model_tokenizer
    return deltas.one_by_one(proceed, tokenizer, delta_text, delta_token_ids, finished)
