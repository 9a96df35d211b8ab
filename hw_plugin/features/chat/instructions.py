"""Keeps each system or developer message where the client put it, in a form that the model sees.

A template may drop such a message, reject it, or move it to the front, where it would change the
prompt's prefix at every turn. It then becomes part of the message beside it.
"""

import functools
import re
from typing import Any

from vllm.renderers import BaseRenderer, ChatParams
from vllm.renderers.inputs.preprocess import extract_prompt_components, parse_dec_only_prompt

from hw_plugin.features.chat import messages
from hw_plugin.features.chat.messages import INSTRUCTING, Message
from hw_plugin.features.tool_use import sample
from hw_plugin.features.tool_use.choice import quietly

# By the role that comes before an instruction: the roles that lead up to it in a trial, and each
# way in which the conversation may go on.
_TRIALS = {
    "": ("", ["user", "user call tool"]),
    "system": ("system", ["user"]),
    "developer": ("developer", ["user"]),
    "user": ("user", ["", "assistant user"]),
    "assistant": ("user assistant", ["", "user"]),
    "tool": ("user call tool", ["", "assistant user"]),
}


def _trial_message(role: str, text: str) -> Message:
    if role == "call":
        return sample.CALL.as_message()
    more = {"tool_call_id": sample.call_id(0)} if role == "tool" else {}
    return {"role": role, "content": text} | more


class Placement:
    """Finds out where a renderer keeps an instruction, by rendering short conversations."""

    def __init__(
        self, renderer: BaseRenderer, template: str | None, form: Any, has_tools: bool
    ) -> None:
        options = {"add_generation_prompt": True, "tools": [sample.TOOL] if has_tools else None}
        self._renderer, self._params = renderer, ChatParams(template, form, options)
        self._has_tools, self.keeps = has_tools, functools.cache(self._keeps)
        self.has_developer = self._render("developer user") != self._render("system user")
        self.is_understood = bool(self._render("user"))

    @quietly()
    def _render(self, roles: str) -> str:
        """Renders a sample chat, or returns "" if a message is rejected, dropped or reordered."""
        texts = {f"Sample text {place}.": role for place, role in enumerate(roles.split())}
        conversation: Any = [_trial_message(role, text) for text, role in texts.items()]
        try:
            _, prompt = self._renderer.render_messages(conversation, self._params)
        except Exception:  # A template is a program, and can raise anything.
            return ""
        parsed = parse_dec_only_prompt(prompt)
        whole, tokens, _ = extract_prompt_components(self._renderer.model_config, parsed)
        whole = whole or self._renderer.get_tokenizer().decode(tokens or [])
        places = [whole.find(text) for text, role in texts.items() if role != "call"]
        return whole if min(places) >= 0 and places == sorted(places) else ""

    def _keeps(self, before: str, role: str) -> bool:
        start, endings = _TRIALS[before]
        endings = [each for each in endings if self._has_tools or "call" not in each]
        for ending in endings:
            if not (plain := self._render(f"{start} {ending}")):
                continue  # The template has no such conversations, with or without instructions.
            # After an instruction at the very end, the prompt must still ask for an answer.
            last_word = "".join(re.split(r"Sample text \d\.", plain)[-1].split()[-1:])
            trial = self._render(f"{start} {role} {ending}")
            if not (trial and trial.rstrip().endswith(last_word)):
                return False
        return any(self._render(f"{start} {role} {ending}") for ending in endings)


_placement = functools.lru_cache(8)(Placement)


def _as_note(instruction: Message) -> Message:
    """Returns the instruction as a user message, in <system> tags unless it holds media."""
    if messages.count_media(instruction):
        return {"role": "user", "content": messages.parts_of(instruction)}
    return {"role": "user", "content": f"<system>\n{messages.text_of(instruction)}\n</system>"}


def _in_place(conversation: list[Message], placement: Placement) -> list[Message]:
    # Each message that the template will get, with the pieces of its content.
    placed: list[tuple[Message, list[Message]]] = []
    ends_with_note = False
    for message in conversation:
        role, before = message["role"], placed[-1][0]["role"] if placed else ""
        if role == "developer" and not placement.has_developer:
            role, message = "system", message | {"role": "system"}
        follows_note, ends_with_note = ends_with_note, False
        if role not in INSTRUCTING:
            notes = placed.pop()[1] if follows_note and role in ("user", "tool") else []
            placed.append((message, [*notes, message]))
        elif before in _TRIALS and not follows_note and placement.keeps(before, role):
            placed.append((message, [message]))
        elif before in INSTRUCTING:
            placed[-1][1].append(message)
        elif before in ("user", "tool"):
            # A turn of its own would make some templates drop the reasoning of earlier ones.
            placed[-1][1].append(_as_note(message))
            ends_with_note = follows_note
        else:
            placed.append((note := _as_note(message), [note]))
            ends_with_note = True
    return [
        host | {"content": messages.joined_content(pieces)} if len(pieces) > 1 else host
        for host, pieces in placed
    ]


def in_place(
    renderer: BaseRenderer, params: ChatParams, conversation: list[Message]
) -> list[Message]:
    if not any(message["role"] in INSTRUCTING for message in conversation):
        return conversation
    has_tools = bool(params.chat_template_kwargs.get("tools"))
    form = params.chat_template_content_format
    placement = _placement(renderer, params.chat_template, form, has_tools)
    return _in_place(conversation, placement) if placement.is_understood else conversation
