"""Corrects vLLM's parsers where they misread what Llama 3, Cohere and Mistral write."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    ExtractedToolCallInformation,
)
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.cohere_command import CohereCommandParser
from vllm.parser.engine.parser_engine_config import ParserEngineConfig, ParserState, Transition
from vllm.tool_parsers.llama_json_engine_tool_parser import LlamaJsonEngineToolParser
from vllm.tool_parsers.utils import find_tool_name

_FIRST_MEMBER = re.compile(r'\{\s*"([^"]*)"\s*:\s*(?:"([^"]*)")?')
_KEYS_OF_A_CALL = "name", "type", "parameters", "arguments"


def _may_be_call(start: str, request: ChatCompletionRequest) -> bool:
    if not request.tools or request.tool_choice == "none":
        return False
    if not (member := _FIRST_MEMBER.match(start)):
        return True
    key, value = member.groups()
    names_no_tool = key == "name" and value and not find_tool_name([*request.tools], value)
    return key in _KEYS_OF_A_CALL and not names_no_tool


class LlamaJsonAnswers(LlamaJsonEngineToolParser):
    """Takes unmarked JSON for a call only if all of it is a call to one of the request's tools."""

    _start = ""  # The reply so far, for as long as it may be an unmarked call.
    _is_answer = False

    def extract_tool_calls(
        self, model_output: str, request: ChatCompletionRequest
    ) -> ExtractedToolCallInformation:
        found = super().extract_tool_calls(model_output, request)
        tools = [*(request.tools or ())]
        is_known = (find_tool_name(tools, call.function.name) for call in found.tool_calls)
        if model_output.startswith("{") and not (found.tool_calls and all(is_known)):
            return ExtractedToolCallInformation(
                tools_called=False, tool_calls=[], content=model_output
            )
        return found

    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
        request: ChatCompletionRequest,
    ) -> DeltaMessage | None:
        if self._is_answer:
            return DeltaMessage(content=delta_text)
        if not (self._start or delta_text).startswith("{"):
            self._start = self._start or delta_text
            texts = previous_text, current_text, delta_text
            tokens = previous_token_ids, current_token_ids, delta_token_ids
            return super().extract_tool_calls_streaming(*texts, *tokens, request)
        self._start, self._request = self._start + delta_text, request
        self._is_answer = not _may_be_call(self._start, request)
        return DeltaMessage(content=self._start) if self._is_answer else None

    def finish_streaming(self) -> DeltaMessage | None:
        if self._is_answer or not self._start.startswith("{"):
            return super().finish_streaming()
        found = self.extract_tool_calls(self._start, self._request)
        calls = [
            DeltaToolCall(
                index=index,
                id=call.id,
                type="function",
                function=DeltaFunctionCall(
                    name=call.function.name, arguments=call.function.arguments
                ),
            )
            for index, call in enumerate(found.tool_calls)
        ]
        return DeltaMessage(tool_calls=calls) if calls else DeltaMessage(content=found.content)


class CohereBareCalls(CohereCommandParser):
    """Gives a call with no arguments `{}`, since clients parse them as JSON."""

    _bare: int | None = None  # The index of the last streamed call, until it has arguments.

    def parse(self, *args: Any, **kwargs: Any) -> Any:
        reasoning, content, calls = super().parse(*args, **kwargs)
        for call in calls or ():
            call.arguments = call.arguments or "{}"
        return reasoning, content, calls

    def _end_bare_call(self) -> list[DeltaToolCall]:
        index, self._bare = self._bare, None
        function = DeltaFunctionCall(arguments="{}")
        return [] if index is None else [DeltaToolCall(index=index, function=function)]

    def parse_delta(self, *args: Any, finished: bool, **kwargs: Any) -> DeltaMessage | None:
        delta, calls = super().parse_delta(*args, finished=finished, **kwargs), []
        for call in delta.tool_calls if delta else ():
            calls += [*(self._end_bare_call() if call.index != self._bare else ()), call]
            self._bare = None if call.function and call.function.arguments else call.index
        if calls := calls + (self._end_bare_call() if finished else []):
            (delta := delta or DeltaMessage()).tool_calls = calls
        return delta


def skipping_call_ids(config: ParserEngineConfig) -> ParserEngineConfig:
    """Returns Mistral's parser with a state that discards the text from [CALL_ID] to [ARGS]."""
    marker, skipping = {"CALL_ID": "[CALL_ID]"}, ParserState.TOOL_PREAMBLE
    return dataclasses.replace(
        config,
        terminals={**config.terminals, **marker},
        token_id_terminals=config.token_id_terminals | marker,
        transitions=config.transitions
        | {
            (ParserState.TOOL_NAME, "CALL_ID"): Transition(skipping, ()),
            (skipping, "ARGS"): Transition(ParserState.TOOL_ARGS, ()),
        },
    )
