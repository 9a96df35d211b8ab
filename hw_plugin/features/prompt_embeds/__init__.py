"""Prompts that come as embeddings, in place of some or all of their tokens."""

from collections.abc import Iterator

from hw_plugin.config.features import Feature, Rule
from hw_plugin.config.vllm_types import VllmConfig
from hw_plugin.connectors.feature import LMCACHE_CONNECTOR, kv_connector


def _rules(config: VllmConfig) -> Iterator[Rule]:
    name, drop = "prompt embeddings", "Drop --enable-prompt-embeds"
    model = config.model_config
    # These read a token's id for more than its embedding, and vLLM would give them none.
    yield model.attn_type == "encoder_only", f"{name} with an encoder-only model", drop
    per_layer = getattr(model.hf_text_config, "hidden_size_per_layer_input", 0)
    yield per_layer, f"{name} with a model that has embeddings for each layer", drop
    # Its keys are made from a prompt's tokens, and such a prompt has none.
    yield kv_connector(config) == LMCACHE_CONNECTOR, f"{name} with LMCache", drop
    yield config.ec_transfer_config, f"{name} with an encoder connector", drop


PROMPT_EMBEDS = Feature(
    "prompt embeddings",
    lambda config: config.model_config and config.model_config.enable_prompt_embeds,
    relies_on=[
        "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.uses_inputs_embeds"
    ],
    rules=_rules,
    needs="prompt_embeds",
    lets_through="prompt embeddings",
    worker=[f"{__name__}.worker:PromptEmbeds"],
)
