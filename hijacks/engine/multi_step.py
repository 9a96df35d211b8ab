from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "multi_step",
    summary="Decodes several tokens in one step, for up to 50 ms, while no request is waiting.",
    reason="vLLM schedules and prepares every token in Python, which takes up to a fifth of a "
    "small model's step.",
    retire_when="vLLM's scheduler can give a model runner several decode steps at once.",
    dispensable=True,
)
shared.add_policies(hijack, uses="get_request_counts hash_block_size max_model_len")
hijack.relies_on(
    "vllm.v1.request:Request.resumable",
    "vllm.forward_context:override_forward_context",
    "vllm.v1.outputs:LogprobsLists.cu_num_generated_tokens",
)
