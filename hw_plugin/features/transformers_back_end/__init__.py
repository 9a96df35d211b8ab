"""Checks a model on vLLM's transformers back end, and lets EAGLE-3 read its inner layers."""

from hw_plugin.config.features import Feature

TRANSFORMERS_BACK_END = Feature(
    "the check of a model that transformers implements",
    lambda config: config.model_config and config.model_config.using_transformers_backend(),
    relies_on=[
        "transformers.masking_utils:AttentionMaskInterface._global_mapping",
        "transformers.models.mixtral.modeling_mixtral:MixtralExperts._apply_gate",
        "vllm.model_executor.models.transformers.base:Base._aux_hidden_states",
        "vllm.model_executor.models.transformers.moe:TransformersMoERunner._forward_super",
        "vllm.model_executor.models.transformers.moe:TransformersMoERunner._moe_state",
    ],
    worker=[f"{__name__}.worker:BackEnd"],
)
