from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import ModelConfig

hijack = Hijack(
    "roberta_positions",
    summary="Opens an XLM-RoBERTa embedder that transformers 5 has saved.",
    reason="vLLM reads `position_embedding_type` from its config.json, where transformers no "
    "longer writes it, and fails with an AttributeError.",
    retire_when="vLLM takes a missing value to mean absolute positions.",
    dispensable=True,
)


@hijack.around(
    "vllm.config.model:ModelConfig._try_verify_and_update_model_config", signature="(self)"
)
def verify(proceed: Proceed, model: ModelConfig) -> object:
    config = model.hf_config
    if config.model_type == "xlm-roberta" and not hasattr(config, "position_embedding_type"):
        config.position_embedding_type = "absolute"
    return proceed()
