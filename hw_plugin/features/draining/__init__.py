"""A server that is told to stop finishes its running requests, and refuses new ones."""

from hw_plugin.config.features import Feature

# For `vllm serve` and `hw-plugin serve` alike: the time that running requests have to finish, and
# that a client's connection then has to close. Kubernetes allows 30 seconds in all.
DRAIN_SECONDS, CLOSING_SECONDS = 20, 2
# What a new request is told, and what a running one is told when its time is up.
REFUSED = "The server is shutting down."
CUT_SHORT = "The server shut down before this request had finished."

DRAINING = Feature(
    "draining", middleware=[("graceful_shutdown", f"{__name__}.shutdown:RefuseWhileDraining")]
)
