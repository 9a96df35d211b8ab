from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks import shared
from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from argparse import Namespace

    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

hijack = Hijack(
    "parser_defaults",
    summary="Chooses a server's tool parser and reasoning parser from the model's templates.",
    reason="vLLM needs three flags for tools and reasoning, and nothing tells a user their values.",
    retire_when="vLLM chooses its parsers itself.",
)
hijack.joins(shared.flag_defaults)
hijack.relies_on(*shared.TEMPLATE_HELPERS)
_ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"


@hijack.around(f"{_ARGUMENTS}.from_cli_args", signature="(cls, args)")
def from_flags(proceed: Proceed, *, args: Namespace) -> EngineArgs:
    arguments = proceed()
    if hasattr(args, "tool_call_parser"):
        vars(arguments)["hw_server_flags"] = args
    return arguments


# This is the first to be given the model's configuration, and the reasoning parser is read next.
@hijack.around(
    f"{_ARGUMENTS}._set_default_chunked_prefill_and_prefix_caching_args",
    signature="(self, model_config)",
)
def set_defaults(proceed: Proceed, arguments: EngineArgs, *, model_config: ModelConfig) -> None:
    proceed()
    if flags := vars(arguments).pop("hw_server_flags", None):
        from hw_plugin.features.tool_use import defaults

        defaults.fill_in(flags, arguments, model_config)


@hijack.around(
    "vllm.v1.engine.async_llm:AsyncLLM.add_request",
    signature="async (self, request_id, prompt, params, arrival_time=..., lora_request=..., "
    "tokenization_kwargs=..., trace_headers=..., priority=..., data_parallel_rank=..., "
    "session_id=..., prompt_text=..., reasoning_ended=..., reasoning_parser_kwargs=..., "
    "kv_hints=...)",
)
async def add_request(
    proceed: Proceed,
    llm: AsyncLLM,
    *,
    prompt: object,
    reasoning_ended: bool | None,
    reasoning_parser_kwargs: object,
) -> object:
    from hw_plugin.features.tool_use import defaults

    # Only a chat has these. Any other prompt's grammar would wait for reasoning that never ends.
    is_raw = reasoning_ended is None and reasoning_parser_kwargs is None
    if is_raw and defaults.chose_reasoning(llm.vllm_config) and not hasattr(prompt, "__anext__"):
        return await proceed(reasoning_ended=True)
    return await proceed()
