"""Multi-step decoding: several forward passes for one step of the scheduler."""

from hw_plugin.config.features import Feature

MULTI_STEP = Feature(
    "multi-step decoding",
    policies=[f"{__name__}.policy:SeveralPasses"],
    worker=[f"{__name__}.passes:LaterPasses"],
)
