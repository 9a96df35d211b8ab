"""Whisper's routes: a recording is decoded as needed, and goes to the engine chunk by chunk."""

from hw_plugin.config.features import Feature

SPEECH = Feature(
    "the times of words",
    lambda config: config.model_config and config.model_config.hf_config.model_type == "whisper",
    worker=[f"{__name__}.worker:Alignment"],
)
