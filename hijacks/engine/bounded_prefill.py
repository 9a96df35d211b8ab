from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "bounded_prefill",
    summary="Keeps the prefill in a step to about a second, while any request is decoding.",
    reason="vLLM limits a step by its tokens. On a CPU, a step of 2,048 can freeze every stream "
    "for half a minute.",
    retire_when="vLLM can limit a step by its time.",
    dispensable=True,
)
shared.add_policies(hijack, uses="running")
hijack.relies_on("vllm.v1.request:Request.is_prefill_chunk")
