from hijacks.registry import Hijack, Proceed
from hw_plugin.config.subclassing import extend
from hw_plugin.config.vllm_types import ParserEngineConfig

hijack = Hijack(
    "misread_calls",
    summary="Tells Llama 3's answers in JSON from its calls, and reads a Mistral call that has an "
    "id and a Cohere call that has no arguments.",
    reason="vLLM streams any JSON object of Llama 3's as a call, takes Mistral's `[CALL_ID]` for "
    "part of the tool's name, and gives Cohere's call arguments that are not JSON.",
    retire_when="vLLM's parsers read them.",
)


@hijack.around(
    "vllm.tool_parsers.llama_json_engine_tool_parser:LlamaJsonEngineToolParser.__init__",
    signature="(self, tokenizer, tools=..., **kwargs)",
)
def make_llama_parser(proceed: Proceed, parser: object) -> None:
    from hw_plugin.features.tool_use.misreadings import LlamaJsonAnswers

    proceed()
    extend(parser, LlamaJsonAnswers)


@hijack.around(
    "vllm.parser.cohere_command:CohereCommandParser.__init__",
    signature="(self, tokenizer, tools=..., *args, **kwargs)",
)
def make_cohere_parser(proceed: Proceed, parser: object) -> None:
    from hw_plugin.features.tool_use.misreadings import CohereBareCalls

    proceed()
    extend(parser, CohereBareCalls)


@hijack.around("vllm.parser.mistral:mistral_config", signature="(*, reasoning_encoding, name=...)")
def configure_mistral_parser(proceed: Proceed) -> ParserEngineConfig:
    from hw_plugin.features.tool_use.misreadings import skipping_call_ids

    return skipping_call_ids(proceed())
