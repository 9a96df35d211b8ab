from hijacks.registry import Hijack, Proceed
from hw_plugin.config.subclassing import extend

hijack = Hijack(
    "bounded_whitespace",
    summary="Allows at most 32 blanks between the tokens of JSON that follows a schema, and none "
    "under the `guidance` back end, which cannot count them.",
    reason="vLLM allows any number, and a model that wants to write something else writes blanks "
    "until `max_tokens`.",
    retire_when="vLLM bounds whitespace by default.",
)
_BACKEND = "vllm.v1.structured_output.backend_"


@hijack.around(f"{_BACKEND}xgrammar:XgrammarBackend._create_compiler", signature="(tokenizer_info)")
def create_compiler(proceed: Proceed) -> object:
    from hw_plugin.features.whitespace import BoundedCompiler

    return extend(proceed(), BoundedCompiler)


@hijack.around(
    f"{_BACKEND}guidance:serialize_guidance_grammar",
    signature="(request_type, grammar_spec, disable_any_whitespace=..., "
    "disable_additional_properties=...)",
)
def serialize_for_guidance(proceed: Proceed) -> str:
    return proceed(disable_any_whitespace=True)
