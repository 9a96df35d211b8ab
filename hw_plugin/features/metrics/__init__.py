"""The engines' own gauges in /metrics."""

from hw_plugin.config.features import Feature

METRICS = Feature(
    "the engine's metrics",
    middleware=[("engine_metrics", f"{__name__}.prometheus:RefreshOnScrape")],
    policies=[f"{__name__}.gauges:Utilisation"],
)
