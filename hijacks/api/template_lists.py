from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from jinja2 import Template

hijack = Hijack(
    "template_lists",
    summary="Lets a chat template call `append` and `pop` on a list.",
    reason="llama.cpp allows that, so templates in GGUF files do it, Kimi K2's among them. "
    "transformers rejects every conversation in which they get that far.",
    retire_when="transformers allows it.",
    dispensable=True,
)


@hijack.around(
    "transformers.utils.chat_template_utils:_compile_jinja_template", signature="(chat_template)"
)
def compile_template(proceed: Proceed) -> Template:
    from hw_plugin.config.subclassing import extend
    from hw_plugin.features.tool_use.template import GrowingLists

    template = proceed()
    extend(template.environment, GrowingLists)
    return template
