from collections.abc import Sequence
from typing import Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import TokenizeParams

hijack = Hijack(
    "dropped_turns",
    summary='Under `truncation: "auto"`, drops the oldest whole turns, in large steps, and leaves '
    "room for the answer.",
    reason="vLLM cuts tokens off the prompt's start, the system prompt with them, and leaves one "
    "token for the answer. Every later turn then misses the prefix cache.",
    retire_when="vLLM truncates by turns.",
)


@hijack.around(
    f"{shared.RENDER_CHAT}_async",
    signature=f"async {shared.RENDER_CHAT_SIGNATURE}",
    outside="system_messages",
)
async def render(
    proceed: Proceed, *, conversations: Sequence[list[Any]], tok_params: TokenizeParams | None
) -> object:
    from hw_plugin.features.chat import truncation

    if not (tok_params and truncation.is_asked_for(tok_params)):
        return await proceed()
    (conversation,) = conversations
    return await truncation.render_chat(proceed, conversation, tok_params)


@hijack.around(
    f"{shared.ONLINE_RENDERER}.render_responses_harmony_messages",
    signature="(self, messages, *, cache_salt, tok_params=...)",
)
def render_harmony(
    proceed: Proceed, *, messages: list[Any], tok_params: TokenizeParams | None
) -> object:
    from hw_plugin.features.chat import truncation

    if not (tok_params and truncation.is_asked_for(tok_params)):
        return proceed()
    return truncation.render_harmony(proceed, messages, tok_params)
