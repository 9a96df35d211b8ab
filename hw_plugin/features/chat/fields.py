"""Acts on the fields of a request that vLLM would ignore, or else refuses them.

A field that we do not know may have been meant to change the answer, so it is refused too.
"""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from pydantic import BaseModel, TypeAdapter, ValidationError
from vllm.exceptions import VLLMValidationError

from hw_plugin.config.settings import nearest

# These cannot change an answer.
_HARMLESS = """
    metadata client_metadata user user_profile_id workspace_id safety_identifier chat_id store
    service_tier speed inference_geo billing_policy access_programs storage_routing provider usage
    background_options server_timeout_minutes fallbacks fallback_credit_token diagnostics betas
    anthropic_version anthropic_beta stream_options timings_per_token return_progress prediction
    prompt_cache_key prompt_cache_options prompt_cache_retention cache_control context_management
    cache_prompt id_slot slot_id n_keep keep_alive num_ctx guided_decoding_backend early_stopping
    session_params user_id
"""
# These only tune a sampler that another field has to switch on.
_TUNING = """
    mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold dry_base dry_allowed_length
    dry_penalty_last_n dry_sequence_breakers repeat_last_n min_keep
"""
# With these values, other servers' fields ask for what vLLM does anyway.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("best_of", "typical_p", "tfs_z", "repeat_penalty"), 1),
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier"), 0),
    **dict.fromkeys(("top_a", "n_probs", "no_stop_trim", "return_hidden_states"), 0),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning"), True),
    "top_n_sigma": -1,
    "n_predict": -1,
    "modalities": ["text"],
    "reasoning_format": "auto",
    "verbosity": "medium",
    "function_call": "none",
}
_IGNORED = {*_HARMLESS.split(), *_TUNING.split()}
_LIMITS = "max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict"
# llama-server's names and vLLM's former ones, with the member of `structured_outputs` for each.
_CONSTRAINTS = {"grammar": "grammar", "json_schema": "json"} | {
    f"guided_{name}": name for name in ("json", "regex", "choice", "grammar")
}
_OPTIONS = "chat_template_kwargs"
# The members of other servers' objects for reasoning, with our field for each.
_OF_REASONING = {
    **dict.fromkeys(("enabled", "type"), _OPTIONS),
    **dict.fromkeys(("budget_tokens", "max_tokens"), "thinking_token_budget"),
    "effort": "reasoning_effort",
}
# vLLM accepts these within `structured_outputs`, and reads only the server's own setting.
_SERVER_WIDE = "disable_any_whitespace", "disable_additional_properties", "whitespace_pattern"
_SUCCESSORS = {"functions": "tools", "function_call": "tool_choice"}


def _is_inert(name: str, value: object) -> bool:
    is_empty = value in (None, "", [], {}) and not (
        value == {} and _CONSTRAINTS.get(name) == "json"
    )
    return name in _IGNORED or is_empty or value == _NEUTRAL.get(name)


def _refuse(name: str, known: Collection[str]) -> NoReturn:
    name = name[:100]
    close = _SUCCESSORS.get(name) or nearest(name.lower(), known, cutoff=0.6)
    raise VLLMValidationError(
        f"This server cannot act on the field `{name}`. "
        + (f"Did you mean `{close}`? " if close else "Leave it out. ")
        + "To have such fields ignored, start the server with HW_PLUGIN_HIJACK_REQUEST_FIELDS=0.",
        parameter=name,
    )


def _as_reasoning(name: str, value: Any) -> dict[str, Any] | None:
    """Translates a DashScope, Ollama, Anthropic or OpenRouter reasoning field to our fields."""
    given = {"enabled": value} if isinstance(value, bool) else value
    if name not in ("enable_thinking", "think", "thinking", "reasoning") or type(given) is not dict:
        return None
    found: dict[str, Any] = {}
    for key, each in given.items():
        if key not in _OF_REASONING:
            return None
        if key == "type":
            each = {"enabled": True, "adaptive": True, "disabled": False}.get(str(each))
        if _OF_REASONING[key] == _OPTIONS:
            if not isinstance(each, bool):
                return None
            each = {"enable_thinking": each}
        found[_OF_REASONING[key]] = each
    return found


def _as_our_fields(name: str, value: Any, fields: Collection[str]) -> dict[str, Any] | None:
    """Returns this route's equivalents of another server's field, or None if there are none."""
    if name in _LIMITS:
        return {limit: value for limit in _LIMITS if limit in fields}
    if name in _CONSTRAINTS:
        # An empty schema allows any JSON, and vLLM would take it for none.
        wanted = {"json_object": True} if value == {} else {_CONSTRAINTS[name]: value}
        return {"structured_outputs": wanted}
    return _as_reasoning(name, value)


def _translate(name: str, value: object, request: BaseModel) -> None:
    fields = type(request).model_fields
    ours = _as_our_fields(name, value, fields)
    if not ours or ours.keys() - fields.keys():
        _refuse(name, fields)
    given = {x: own for x in ours if (own := vars(request)[x]) not in (None, fields[x].default)}
    for field, meant in ours.items():
        try:
            meant = TypeAdapter[Any](fields[field].annotation or Any).validate_python(meant)
        except ValidationError as error:
            message = f"`{name}` is not valid: {error.errors()[0]['msg']}."
            raise VLLMValidationError(message, parameter=name) from None
        if name in _LIMITS:
            meant = min([meant, *given.values()])
        elif field == _OPTIONS:
            meant |= given.get(field, {})
        elif given.get(field, meant) != meant:
            raise VLLMValidationError(f"Send `{name}` or `{field}`, not both.", parameter=name)
        setattr(request, field, meant)


def settle(request: BaseModel) -> None:
    """Changes one of OpenAI's requests in place, so that vLLM ignores nothing that matters."""
    for name, value in (request.model_extra or {}).items():
        if not _is_inert(name, value):
            _translate(name, value, request)
    for name in _SERVER_WIDE:
        if getattr(getattr(request, "structured_outputs", None), name, None):
            _refuse(f"structured_outputs.{name}", ())


def settle_response(request: Any) -> None:
    """Does what `settle` does, and joins the texts of an item, of which vLLM reads the first."""
    settle(request)
    request.truncation = request.truncation or "disabled"  # vLLM would take null for "auto".
    for item in () if isinstance(request.input, str) else request.input:
        fields = item if isinstance(item, dict) else vars(item)
        if fields.get("role") == "assistant" or fields.get("type") == "reasoning":
            for key in ("content", "summary"):
                if fields.get(key) and not isinstance(fields[key], str):
                    fields[key] = _as_one_part([*fields[key]])


def _as_one_part(parts: list[Any]) -> list[Any]:
    members = [part if isinstance(part, dict) else vars(part) for part in parts]
    if any("text" not in each and "refusal" not in each for each in members):
        raise VLLMValidationError("An assistant's item may hold only text.", parameter="input")
    if members:
        members[0]["text"] = "\n".join(x.get("text") or x.get("refusal") or "" for x in members)
    return parts[:1]


def check_messages(request: Any, body: Mapping[str, object]) -> None:
    """Checks one of Anthropic's requests against its body, since vLLM keeps no other field."""
    fields = type(request).model_fields
    for name, value in body.items():
        if name not in fields and not _is_inert(name, value):
            _refuse(name, fields)
    blocks = (
        x for each in request.messages if isinstance(each.content, list) for x in each.content
    )
    for part in (x for block in blocks if isinstance(block.content, list) for x in block.content):
        if part.get("type") not in ("text", "image", "tool_reference"):
            message = f"A tool's result may hold text and images, not {part.get('type')!r:.100}."
            raise VLLMValidationError(message, parameter="messages")
