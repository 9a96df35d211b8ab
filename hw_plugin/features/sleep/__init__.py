"""Sleep mode: a worker gives its memory back to the host until it is woken."""

from hw_plugin.config.features import Feature

SLEEP = Feature("sleep mode", worker=[f"{__name__}.worker:SleepingWeights"])
