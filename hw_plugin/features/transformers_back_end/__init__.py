"""Refuses a model that would give other answers on vLLM's transformers back end."""

from hw_plugin.config.features import Feature

TRANSFORMERS_BACK_END = Feature(
    "the check of a model that transformers implements",
    lambda config: config.model_config and config.model_config.using_transformers_backend(),
    relies_on=[
        "transformers.masking_utils:AttentionMaskInterface._global_mapping",
        "transformers.models.mixtral.modeling_mixtral:MixtralExperts._apply_gate",
    ],
    worker=[f"{__name__}.worker:BackEndCheck"],
)
