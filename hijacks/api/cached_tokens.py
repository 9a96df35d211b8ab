from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "cached_tokens",
    summary="Reports a prompt's cached tokens in `usage`, unless given "
    "`--no-enable-prompt-tokens-details`.",
    reason="vLLM leaves them out, so a client cannot tell whether its prompts are being reused.",
    retire_when="vLLM reports them by default.",
    dispensable=True,
)
hijack.joins(shared.flag_defaults)
