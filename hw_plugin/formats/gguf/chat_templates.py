"""A GGUF file's chat templates, or its family's if it has none, as many of Ollama's do not."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from hw_plugin.formats.gguf import SYSTEM_PROMPT
from hw_plugin.formats.gguf.container import File

_KEY = "tokenizer.chat_template"


class _Format(NamedTuple):
    """A chat format: the template of each role's message, with {} for its text."""

    system: str
    user: str
    assistant: str
    image: str = ""
    start: str = ""
    system_joins_user: bool = False  # It then opens the first user's message.


def _turns(
    turn: str,
    assistant: str = "assistant",
    image: str = "",
    roles: Sequence[str] = ("system", "user"),
) -> _Format:
    system, user, answer = (turn.replace("ROLE", role) for role in (*roles, assistant))
    return _Format(system, user, answer, image)


_BAR = "\uff5c"
# By a token that only that family has. The first that fits counts.
_FORMATS = {
    "<|turn>": _turns("<|turn>ROLE\n{}<turn|>\n", "model"),
    "<start_of_turn>": _turns(
        "<start_of_turn>ROLE\n{}<end_of_turn>\n", "model", "<start_of_image>"
    )._replace(system="{}\n\n", system_joins_user=True),
    "<|header_start|>": _turns("<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>"),
    "<|start_header_id|>": _turns("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>"),
    "<|start_of_role|>": _turns("<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n"),
    "<|START_OF_TURN_TOKEN|>": _turns(
        "<|START_OF_TURN_TOKEN|><|ROLE_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
        "CHATBOT",
        roles=("SYSTEM", "USER"),
    ),
    "[gMASK]": _turns("<|ROLE|>{}")._replace(start="[gMASK]<sop>"),
    f"<{_BAR}User{_BAR}>": _Format(
        "{}",
        f"<{_BAR}User{_BAR}>{{}}",
        f"<{_BAR}Assistant{_BAR}>{{}}<{_BAR}end\u2581of\u2581sentence{_BAR}>",
    ),
    "<|im_start|>": _turns(
        "<|im_start|>ROLE\n{}<|im_end|>\n", image="<|vision_start|><|image_pad|><|vision_end|>"
    ),
    "<|assistant|>": _turns("<|ROLE|>\n{}<|end|>\n"),
    "[SYSTEM_PROMPT]": _Format("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>"),
    "[INST]": _Format("{}\n\n", "[INST]{}[/INST]", "{}</s>", system_joins_user=True),
}
_TEMPLATE = """
{%- set remedy = ' This file has no chat template. Pass its model\\'s with --chat-template.' -%}
{%- if tools %}{{ raise_exception('Tools need a chat template.' + remedy) }}{% endif -%}
{%- set held = namespace(text='') -%}
{{ form.start }}
{%- for message in messages -%}
  {%- set role = 'system' if message.role == 'developer' else message.role -%}
  {%- if role not in ('system', 'user', 'assistant') or message.tool_calls -%}
    {{ raise_exception('Tool calls and other roles need a chat template.' + remedy) }}
  {%- endif -%}
  {%- set text -%}
    {%- if message.content is string %}{{ message.content }}{% else -%}
      {%- for part in message.content or [] -%}
        {{ part.text if part.type == 'text' else form.image }}
      {%- endfor -%}
    {%- endif -%}
  {%- endset -%}
  {%- if role == 'system' and form.system_joins_user -%}
    {%- set held.text = held.text + form.system.replace('{}', text) -%}
  {%- else -%}
    {{ form[role].replace('{}', held.text + text) }}
    {%- set held.text = '' -%}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}{{ form.assistant.split('{}')[0] }}{% endif -%}
"""


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _for_family(file: File) -> dict[str, str]:
    tokens = set(file.get("tokenizer.ggml.tokens"))
    form = next((form for token, form in _FORMATS.items() if token in tokens), None)
    return (
        {"default": f"{{%- set form = {_literal(form._asdict())} -%}}{_TEMPLATE}"} if form else {}
    )


def _completed(template: str, start: str, system: str) -> str:
    # llama.cpp starts every prompt with this token. vLLM leaves a chat's to its template.
    if start and start not in template and "bos_token" not in template:
        template = "{{ bos_token }}" + template
    if system:
        first = _literal({"role": "system", "content": system})
        template = (
            "{% if messages[0].role not in ('system', 'developer') %}"
            f"{{% set messages = [{first}] + messages %}}{{% endif %}}{template}"
        )
    return template


def of(file: File, start: str) -> dict[str, str] | str | None:
    """Returns the chat template, or a dict if there is also a `tool_use` one, or None.

    transformers uses `tool_use` for a request with tools. `start` is the BOS token, if any.
    """
    names = {key.removeprefix(f"{_KEY}."): key for key in file.keys if key.startswith(f"{_KEY}.")}
    found = {name: file.get(key) for name, key in names.items() if name in ("default", "tool_use")}
    if default := file.get(_KEY, "") or found.get("default") or found.get("tool_use"):
        found["default"] = default
    system = file.get(SYSTEM_PROMPT, "")
    found = {name: _completed(x, start, system) for name, x in (found or _for_family(file)).items()}
    return found if len(found) > 1 else found.get("default")
