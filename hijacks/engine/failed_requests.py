from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "failed_requests",
    summary="Ends only the request that raised in a step, or that has no token to draw, and "
    "names the cause.",
    reason="A worker has no way to tell vLLM's scheduler that one request has failed. Any "
    "exception ends the engine, and logits that are all NaN give token 0 for ever.",
    retire_when="vLLM's ModelRunnerOutput can carry an error for each request.",
)
shared.add_policies(hijack, uses="_preempt_request")
