"""Has vLLM's parsers read a reply as the chat route would have them, whole and streamed."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager

from hw_plugin.features.tool_use import sample
from hw_plugin.features.tool_use.sample import Reply
from hw_plugin.features.tool_use.template import ChatTemplate, Options


class Reader:
    """Parses replies with vLLM's parsers. Their errors, as for a missing token, propagate."""

    def __init__(
        self, template: ChatTemplate, tools: str, reasoning: str, options: Options
    ) -> None:
        self._template, self._tokenizer, self._options = template, template.tokenizer, options
        self._kind: Any = ParserManager.get_parser(
            tools or None,
            reasoning or None,
            enable_auto_tools=True,
            is_harmony=template.model.hf_config.model_type == "gpt_oss",
            tokenizer=self._tokenizer,
        )
        self._prompt = self._tokenizer.encode(template.prompt(options), add_special_tokens=False)
        fields = {"messages": [sample.QUESTION], "chat_template_kwargs": options}
        request = ChatCompletionRequest.model_validate(
            fields | ({"tools": [sample.TOOL]} if tools else {})
        )
        self._request = request
        self._request = self._parser().adjust_request(request)

    def _new_parser(self) -> Any:
        return self._kind(
            self._tokenizer,
            self._request.tools,
            chat_template_kwargs=self._options,
            model_config=self._template.model,
        )

    def _parser(self) -> Any:
        parser = self._new_parser()
        parser.set_prompt_token_ids(self._prompt)
        return parser

    def holds_grammar_back(self, before_answer: str) -> bool:
        """Whether the engine would still wait for reasoning to end, after the model wrote this."""
        parser = self._new_parser()
        tokens = self._prompt + self._tokenizer.encode(before_answer, add_special_tokens=False)
        return bool(parser.reasoning_parser) and not parser.is_reasoning_end(tokens)

    def _deltas(self, output: str, size: int) -> Iterator[tuple[str, list[int], bool]]:
        (tokens, end), sent = self._template.generated(output), ""
        for start in range(0, len(tokens), size):
            text = self._tokenizer.decode(
                tokens[: min(start + size, end)],
                skip_special_tokens=self._request.skip_special_tokens is not False,
            ).rstrip("\N{REPLACEMENT CHARACTER}")
            yield text[len(sent) :], tokens[start : start + size], start + size >= len(tokens)
            sent = text

    def whole(self, output: str) -> Reply:
        ((text, tokens, _),) = self._deltas(output, len(output) * 4 + 1)
        reasoning, content, calls = self._parser().parse(
            text, self._request, enable_auto_tools=True, model_output_token_ids=tokens
        )
        return _reply(reasoning, content, [(call.name, call.arguments) for call in calls or ()])

    def streamed(self, output: str, size: int = 1) -> Reply:
        """Parses `output` as a stream in which `size` tokens arrive at a time."""
        parser, reasoning, content = self._parser(), "", ""
        calls: defaultdict[int, list[str]] = defaultdict(lambda: ["", ""])
        for text, tokens, finished in self._deltas(output, size):
            delta = parser.parse_delta(text, tokens, self._request, self._prompt, finished=finished)
            if delta:
                reasoning += delta.reasoning or ""
                content += delta.content or ""
                for call in (each for each in delta.tool_calls or () if each.function):
                    calls[call.index][0] += call.function.name or ""
                    calls[call.index][1] += call.function.arguments or ""
        return _reply(reasoning, content, [(name, text) for name, text in calls.values()])


def _reply(reasoning: str | None, content: str | None, calls: list[tuple[str, str]]) -> Reply:
    parsed = tuple((name, json.loads(arguments)) for name, arguments in calls)
    return Reply((reasoning or "").strip(), (content or "").strip(), parsed)
