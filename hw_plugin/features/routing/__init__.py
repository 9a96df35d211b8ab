"""Serves a request on the data-parallel rank that a proxy has chosen."""

from hw_plugin.config.features import Feature

RANK_ROUTING = Feature(
    "routing by rank", middleware=[("dp_rank_routing", f"{__name__}.rank_routing:RankMiddleware")]
)
