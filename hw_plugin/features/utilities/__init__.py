"""Asking a running engine where its time goes. The hijacks import this, so it imports no vLLM."""

from hw_plugin.config.features import Feature

STEP_FLAGS = Feature(
    "profiles and unchunked scheduling",
    policies=[f"{__name__}.profile:Profiler", f"{__name__}.unchunked:Unchunked"],
)
STEP_LOG = Feature(
    "the log of steps",
    policies=[f"{__name__}.steps:StepLog"],
    worker=[f"{__name__}.step_times:StepTimes"],
)
