"""Our middleware in the API server, and its order."""

from collections.abc import Collection
from typing import Any

from fastapi import FastAPI

from hw_plugin.api.body_limits import BodyLimitsMiddleware
from hw_plugin.api.image_memory import limiting_images
from hw_plugin.api.keep_alive import KeepAlive
from hw_plugin.api.prometheus import RefreshOnScrape
from hw_plugin.api.rank_routing import RankMiddleware
from hw_plugin.api.shutdown import RefuseWhileDraining
from hw_plugin.features.fairness.fair_queues import marking_requests

# Each with its hijack. A request passes them from top to bottom.
MIDDLEWARE: tuple[tuple[str, Any], ...] = (
    ("dp_rank_routing", RankMiddleware),
    ("engine_metrics", RefreshOnScrape),
    ("fair_queues", marking_requests),
    ("graceful_shutdown", RefuseWhileDraining),
    ("request_checks", BodyLimitsMiddleware),
    ("request_checks", limiting_images),
    ("keep_alive", KeepAlive),
)


def add(app: FastAPI, hijacks: Collection[str]) -> None:
    for hijack, middleware in reversed(MIDDLEWARE):
        if hijack in hijacks:
            app.add_middleware(middleware)
