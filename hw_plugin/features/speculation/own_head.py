"""Finds the layer for multi-token prediction (MTP) that some models ship with their weights."""

import copy

from hw_plugin.config.vllm_types import ModelConfig, VllmConfig
from hw_plugin.connectors.feature import has_peers
from hw_plugin.formats import GGUF

# By the text model's type, how the names of its first MTP layer's tensors begin. `{}` stands for
# the number of the model's own layers.
_PREFIXES = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), "mtp.layers.0."),
    **dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), "model.layers.{}."),
}


def _is_in_the_files(model: ModelConfig) -> bool:
    """Returns whether the weights are there. Fine-tuning often drops them, and keeps the config."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    text = model.hf_text_config
    if not (prefix := _PREFIXES.get(text.model_type)):
        return False
    if model.quantization == GGUF:
        return bool(model.hf_config.quantization_config.get("mtp"))
    names = get_safetensors_params_metadata(model.model, revision=model.revision)
    return any(name.startswith(prefix.format(text.num_hidden_layers)) for name in names)


def is_usable(config: VllmConfig) -> bool:
    """Returns whether the model has an MTP layer that this set-up can run."""
    model = config.model_config
    in_lockstep = model.is_moe and config.parallel_config.data_parallel_size > 1
    return not (has_peers(config) or in_lockstep) and _is_in_the_files(model)


def config_for(config: VllmConfig) -> VllmConfig:
    """Returns a copy of the configuration that asks for the MTP layer, to load that layer with."""
    from vllm.config import SpeculativeConfig

    asking = copy.copy(config)
    # With one draft, vLLM builds for the first MTP layer alone, which we then run at every depth.
    asking.speculative_config = SpeculativeConfig(
        method="mtp",
        num_speculative_tokens=1,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    return asking
