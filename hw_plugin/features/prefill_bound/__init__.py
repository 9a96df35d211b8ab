"""Limits a step's prefill, so that a long prompt does not stall the requests that are streaming."""

from hw_plugin.config.features import Feature

PREFILL_BOUND = Feature("the bound on prefill", policies=[f"{__name__}.policy:PrefillBound"])
