from collections.abc import Sequence
from typing import Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import BaseRenderer, ChatParams

hijack = Hijack(
    "system_messages",
    summary="Keeps each `system` or `developer` message in its place. Where the template would "
    "drop, reject or move one, it joins the message beside it.",
    reason="vLLM lets a template drop it, or moves it to the front, so that an agent's reminder "
    "makes every turn miss the prefix cache.",
    retire_when="vLLM keeps such messages in place.",
)


@hijack.around(f"{shared.RENDER_CHAT}_async", signature=f"async {shared.RENDER_CHAT_SIGNATURE}")
@hijack.around(shared.RENDER_CHAT, signature=shared.RENDER_CHAT_SIGNATURE)
def render(
    proceed: Proceed,
    renderer: BaseRenderer,
    *,
    conversations: Sequence[list[Any]],
    chat_params: ChatParams,
) -> object:
    from hw_plugin.features.chat import instructions

    placed = [instructions.in_place(renderer, chat_params, each) for each in conversations]
    return proceed(conversations=placed)


@hijack.around(
    "vllm.entrypoints.anthropic.serving:AnthropicServingMessages._should_merge_inline_system",
    signature="(cls, online_renderer)",
    replaces=True,
)
def should_move_to_front(proceed: Proceed) -> bool:
    return False
