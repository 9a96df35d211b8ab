"""Refuses a request that is too large, or that the engine could not take."""

from hw_plugin.config.features import Feature

INPUT_CHECKS = Feature(
    "the checks of requests",
    middleware=[
        ("request_checks", f"{__name__}.body_limits:BodyLimitsMiddleware"),
        ("request_checks", f"{__name__}.image_memory:limiting_images"),
    ],
)
