from typing import Any

from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members

hijack = Hijack(
    "token_deltas",
    summary="Gives vLLM's older streaming parsers one token at a time, and all of them until the "
    "reasoning has ended.",
    reason="They lose parts of a call's arguments when tokens arrive together, as they do from a "
    "step of several passes, from speculation, and on a busy server.",
    retire_when="vLLM's parsers read the same however tokens are grouped.",
)
_PARSER = "vllm.parser.abstract_parser:DelegatingParser"
hijack.relies_on(*members("vllm.parser.abstract_parser:Parser", "_engine_based _stream_state"))


@hijack.around(
    f"{_PARSER}.parse_delta",
    signature="(self, delta_text, delta_token_ids, request, prompt_token_ids=..., *, finished)",
)
def parse_delta(
    proceed: Proceed, parser: Any, *, delta_text: str, delta_token_ids: list[int], finished: bool
) -> object:
    # The newer parsers lose track only where the reasoning parser hands over to the tool parser.
    if len(delta_token_ids) < 2 or (parser._engine_based and parser._stream_state.reasoning_ended):
        return proceed()
    from hw_plugin.features.tool_use import deltas

    tokenizer = parser.model_tokenizer
    return deltas.one_by_one(proceed, tokenizer, delta_text, delta_token_ids, finished)
