from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from argparse import ArgumentParser

hijack = Hijack(
    "cached_tokens",
    summary="Reports a prompt's cached tokens in `usage`, unless given "
    "`--no-enable-prompt-tokens-details`.",
    reason="vLLM leaves them out, so a client cannot tell whether its prompts are being reused.",
    retire_when="vLLM reports them by default.",
)


# The server's own flags are added just before these, and before vLLM loads its plugins.
@hijack.around(
    "vllm.engine.arg_utils:EngineArgs.add_cli_args",
    signature="(parser)",
    outside="graceful_shutdown",
)
def add_arguments(proceed: Proceed, *, parser: ArgumentParser) -> object:
    if parser.get_default("enable_prompt_tokens_details") is False:
        parser.set_defaults(enable_prompt_tokens_details=True)
    return proceed()
