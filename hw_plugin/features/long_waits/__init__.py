"""During a long prefill, keeps the client's connection alive and logs the progress."""

from hw_plugin.config.features import Feature

# The silence after which a stream gets a keep-alive, in `vllm serve` and `hw-plugin serve` alike.
KEEP_ALIVE_SECONDS = 10

LONG_WAITS = Feature(
    "long waits",
    middleware=[("keep_alive", f"{__name__}.keep_alive:KeepAlive")],
    policies=[f"{__name__}.prefill_progress:PrefillProgress"],
)
