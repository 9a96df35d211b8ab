from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "prompt_cache",
    summary="Keys the prompt cache by the workers' weights and by an adapter's files, and keeps a "
    "failed step's KV out of it.",
    reason="vLLM's offloading knows a model and an adapter by their names, and stores whatever a "
    "step has left.",
    retire_when="vLLM keys offloaded blocks by content, and stores only those of a step that ended "
    "well.",
    dispensable=True,
)
shared.add_policies(hijack, "get_kv_connector")
hijack.joins(*shared.ENGINE_EVENTS, shared.adapter_loading)
