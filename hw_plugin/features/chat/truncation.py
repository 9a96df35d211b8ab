"""`truncation: "auto"`: drops a conversation's oldest turns until it leaves room for an answer.

It cuts only at multiples of a large step, measured from the conversation's start. Later turns
therefore get the same cut, and hit the prefix cache, until they have filled that step.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from vllm.entrypoints.openai.parser.harmony_utils import get_user_message
from vllm.exceptions import VLLMValidationError
from vllm.renderers import TokenizeParams

from hw_plugin.features.chat import messages

# The answer gets this share of the context, unless the request allows it fewer tokens.
_ANSWER_SHARE = 0.25
# A step is about half of the tokens that turns may have, at three or four bytes to a token.
_STEP_BYTES_PER_TOKEN = 1.5
# What a message's markers and one image or sound count for, when a step is measured.
_MESSAGE_BYTES, _MEDIA_BYTES = 16, 2000


class Entry(NamedTuple):
    """A message's role and size, which is all that choosing a cut needs."""

    role: str
    bytes: int


def is_asked_for(params: TokenizeParams) -> bool:
    """Whether `params` come from a `/v1/responses` request with `truncation: "auto"`."""
    is_response = params.max_output_tokens_param == "max_output_tokens"
    return is_response and params.truncate_prompt_tokens == -1


def _count_instructions(entries: Sequence[Entry]) -> int:
    return messages.count_leading_instructions({"role": entry.role} for entry in entries)


def _shorter_forms(entries: Sequence[Entry], step: float) -> Iterator[Sequence[range]]:
    """Yields the ranges of indices to keep, with one more step dropped each time.

    The leading instructions always stay. Within the last turn, the user's message stays too, and
    the oldest calls go with their results.
    """
    roles, head = [entry.role for entry in entries], _count_instructions(entries)
    pairs = [*enumerate(itertools.pairwise(roles), 1)][head:]
    turns = [head] + [n for n, (a, b) in pairs if a == "assistant" and b not in (a, "tool")]
    calls = [n for n, (a, b) in pairs if a == "tool" and b == "assistant" and n > turns[-1]]
    reply = next((n for n in range(turns[-1], len(roles)) if roles[n] == "assistant"), len(roles))
    before = [0, *itertools.accumulate(entry.bytes for entry in entries[head:])]
    dropped = 0.0
    for cut in (cuts := turns[1:] + calls):
        if (steps := before[cut - head] // step) > dropped or cut in (turns[-1], cuts[-1]):
            dropped = steps
            question = range(turns[-1], min(reply, cut))
            yield range(head), question, range(cut, len(roles))


def _search(
    entries: Sequence[Entry], params: TokenizeParams
) -> Generator[Sequence[int], float, Sequence[int]]:
    """Returns the indices of the longest form that leaves room, or else of the shortest.

    It yields each form that it wants measured, and is sent its number of tokens. The index -1
    stands for a short message of a user's.
    """
    assert params.max_total_tokens
    room = int(params.max_total_tokens * _ANSWER_SHARE)
    limit = params.max_total_tokens - min(params.max_output_tokens or room, room)
    whole = range(len(entries))
    if (yield whole) <= limit:
        return whole
    fixed = yield [*range(_count_instructions(entries)), -1]
    forms = [[whole], *_shorter_forms(entries, max(limit - fixed, room) * _STEP_BYTES_PER_TOKEN)]
    low, high = 0, len(forms) - 1
    while high - low > 1:
        middle = (low + high) // 2
        fits = (yield [*itertools.chain(*forms[middle])]) <= limit
        low, high = (low, middle) if fits else (middle, high)
    return [*itertools.chain(*forms[high])]


def _entry_of(message: messages.Message) -> Entry:
    more = (message.get(key) or "" for key in ("reasoning", "tool_calls"))
    text = "".join([messages.text_of(message), *map(str, more)])
    media = messages.count_media(message) * _MEDIA_BYTES
    return Entry(message["role"], len(text.encode()) + media + _MESSAGE_BYTES)


async def render_chat(
    render: Callable[..., Awaitable[Any]], conversation: list[Any], params: TokenizeParams
) -> Any:
    """Calls `render`, a renderer's `render_chat_async`, with the messages that fit."""
    search = _search([*map(_entry_of, conversation)], params)
    uncut = dataclasses.replace(params, truncate_prompt_tokens=None)
    given = [*conversation, {"role": "user", "content": "?"}]

    def of(kept: Sequence[int]) -> Awaitable[Any]:
        # vLLM parses a call's arguments in place, so each rendering needs its own copy.
        return render(conversations=[copy.deepcopy([given[n] for n in kept])], tok_params=uncut)

    kept, result = next(search), None
    while True:
        try:
            result = await of(kept)
            tokens = float(len(result[1][0]["prompt_token_ids"]))
        except VLLMValidationError as error:
            if error.parameter not in ("input_tokens", "input_text"):
                raise
            result, tokens = None, math.inf
        try:
            kept = search.send(tokens)
        except StopIteration as end:
            return result if result and end.value == kept else await of(end.value)


def render_harmony(
    render: Callable[..., Any], conversation: list[Any], params: TokenizeParams
) -> Any:
    """Calls `render`, which writes gpt-oss's prompt, with the Harmony messages that fit."""
    entries = [Entry(each.author.role.value, len(each.to_json())) for each in conversation]
    search, given = _search(entries, params), [*conversation, get_user_message("?")]
    try:
        kept = next(search)
        while True:
            prompt = render(messages=[given[n] for n in kept], tok_params=None)
            kept = search.send(len(prompt["prompt_token_ids"]))
    except StopIteration as end:
        uncut = dataclasses.replace(params, truncate_prompt_tokens=None)
        return render(messages=[given[n] for n in end.value], tok_params=uncut)
