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


# Not where the flag is added, which is before vLLM loads its plugins.
@hijack.around(
    "vllm.utils.argparse_utils:FlexibleArgumentParser.parse_args",
    signature="(self, args=..., namespace=...)",
)
def parse_args(proceed: Proceed, parser: ArgumentParser) -> object:
    from hw_plugin.api import defaults

    defaults.report_cached_tokens(parser)
    return proceed()
