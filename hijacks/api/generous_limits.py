from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import TokenizeParams

hijack = Hijack(
    "generous_limits",
    summary="Takes a `max_tokens` above the model's context, and answers until the context ends.",
    reason="vLLM refuses it, though it is only an upper limit. Anthropic's clients must send it.",
    retire_when="vLLM lowers it to what fits.",
    dispensable=True,
)


@hijack.around("vllm.renderers.params:TokenizeParams.__post_init__", signature="(self)")
def check_limits(proceed: Proceed, params: TokenizeParams) -> None:
    if params.max_total_tokens and (params.max_output_tokens or 0) > params.max_total_tokens:
        object.__setattr__(params, "max_output_tokens", params.max_total_tokens)  # It is frozen.
    proceed()
