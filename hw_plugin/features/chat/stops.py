"""Applies a chat's `stop` strings to its answer, and not to the reasoning that comes first."""

from typing import Any

from vllm.config import VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import Parser
from vllm.parser.harmony import HarmonyParser
from vllm.parser.parser_manager import ParserManager
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
from vllm.v1.engine.output_processor import OutputProcessor

from hw_plugin.config.subclassing import extend

_REQUEST = ChatCompletionRequest.model_validate({"messages": []})


class _AfterReasoning(BaseIncrementalDetokenizer):
    """A detokenizer that ignores stop strings until its own parser finds the answer's start."""

    parser: Parser | None
    prompt: list[int] | None

    def decode_next(self, next_token_id: int) -> str:
        text = super().decode_next(next_token_id)  # type: ignore[safe-super]
        if self.parser:
            try:
                found = self.parser.parse_delta(
                    text, [next_token_id], _REQUEST, self.prompt, finished=False
                )
            except Exception:  # Here it would fail every request. The route's parser reports it.
                self.parser = None
                return text
            # The blank lines that follow reasoning are not the answer's.
            if found and ((found.content or "").strip() or found.tool_calls):
                self.parser = None
            else:
                self.min_tokens = max(self.min_tokens, self.num_output_tokens())
        return text


class _Outputs(OutputProcessor):
    hw_config: VllmConfig

    def add_request(self, request: EngineCoreRequest, *args: Any, **kwargs: Any) -> None:
        super().add_request(request, *args, **kwargs)
        detokenizer = self.request_states[request.request_id].detokenizer
        options = request.reasoning_parser_kwargs  # Only a chat with a reasoning parser has them.
        if options is None or not getattr(detokenizer, "stop", None):
            return
        model = self.hw_config.model_config
        kind: Any = HarmonyParser  # Asking for it would take the server's tool parser from it.
        if model.hf_config.model_type != "gpt_oss":
            name = self.hw_config.structured_outputs_config.reasoning_parser
            kind = ParserManager.get_parser(reasoning_parser_name=name)
        if kind:
            waiting = extend(detokenizer, _AfterReasoning)
            waiting.parser = kind(self.tokenizer, model_config=model, **options)
            waiting.prompt = request.prompt_token_ids


def install(outputs: OutputProcessor, config: VllmConfig) -> None:
    extend(outputs, _Outputs).hw_config = config
