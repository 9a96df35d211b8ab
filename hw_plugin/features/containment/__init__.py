"""An error in a step fails only the requests that it belongs to."""

from hw_plugin.config.features import Feature

CONTAINMENT = Feature(
    "the containment of errors",
    policies=[f"{__name__}.policy:FailedRequests", f"{__name__}.policy:LostAdapters"],
    worker=[f"{__name__}.worker:Containment"],
)
