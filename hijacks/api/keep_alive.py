from hijacks import shared
from hijacks.registry import Hijack

hijack = Hijack(
    "keep_alive",
    summary="Sends a keep-alive on any stream that has been silent for 10 seconds.",
    reason="A long prompt takes minutes on a CPU, and clients and proxies time out. vLLM's "
    "`--sse-keep-alive-interval` is off by default, and reaches only chat and completions.",
    retire_when="vLLM keeps every stream alive by default.",
    dispensable=True,
)
hijack.joins(shared.flag_defaults, shared.middleware)
