"""A server that is told to stop finishes its running requests, and refuses new ones."""

from hw_plugin.config.features import Feature

DRAINING = Feature(
    "draining", middleware=[("graceful_shutdown", f"{__name__}.shutdown:RefuseWhileDraining")]
)
