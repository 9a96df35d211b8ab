from enum import Enum

from hijacks.registry import Hijack, Proceed
from hw_plugin.config.subclassing import extend

hijack = Hijack(
    "bounded_whitespace",
    summary="Allows at most 32 blanks between the tokens of JSON that follows a schema. The "
    "`guidance` back end allows them only after a comma or a colon, and not in a structural tag.",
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
def serialize(proceed: Proceed, *, request_type: Enum, disable_any_whitespace: bool) -> str:
    from hw_plugin.features.whitespace import with_blanks_after_separators

    compact = proceed(disable_any_whitespace=True)
    takes_blanks = request_type.name in ("JSON", "JSON_OBJECT") and not disable_any_whitespace
    return with_blanks_after_separators(compact) if takes_blanks else compact
