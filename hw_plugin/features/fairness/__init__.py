"""One large request does not hold up the others."""

from hw_plugin.config.features import Feature

FAIRNESS = Feature(
    "fair turns",
    middleware=[("fair_queues", f"{__name__}.fair_queues:marking_requests")],
    policies=[f"{__name__}.fair_batches:FairBatches"],
)
