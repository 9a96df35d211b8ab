from typing import Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import GenerateBaseServing

hijack = Hijack(
    "reasoning_switch",
    summary="Still sets reasoning apart when a request switches it off and the template does not.",
    reason="vLLM's parsers believe `enable_thinking`, which `/think` in a prompt overrules and "
    "some templates ignore. The reasoning then lands in `content`.",
    retire_when="vLLM's parsers go by the prompt alone.",
)
hijack.relies_on(*shared.TEMPLATE_HELPERS)
_ROUTES, _OPTIONS = "vllm.entrypoints.openai", "_effective_chat_template_kwargs"


@hijack.around(
    f"{_ROUTES}.chat_completion.serving:OpenAIServingChat.{_OPTIONS}", signature="(self, request)"
)
@hijack.around(
    f"{_ROUTES}.responses.serving:OpenAIServingResponses.{_OPTIONS}", signature="(self, request)"
)
def parser_options(proceed: Proceed, serving: GenerateBaseServing, *, request: Any) -> object:
    from hw_plugin.features.chat import switch

    return switch.as_rendered(proceed(), serving, request)
