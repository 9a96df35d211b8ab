import copy

from hijacks.registry import Hijack, Proceed
from hw_plugin.config.upstream import members
from hw_plugin.config.vllm_types import ModelConfig, PoolingIOProcessor
from hw_plugin.features.sentence_transformers import settings

hijack = Hijack(
    settings.HIJACK,
    summary="Embeds and reranks with all that sentence-transformers saved: pooling modes, modules, "
    "prompts, `truncate_dim` and the similarity. Refuses a module that it does not know.",
    reason="vLLM knows three pooling modes and Dense modules, and silently skips the rest. It also "
    "scores an empty document without its separator.",
    retire_when="vLLM gives what `encode` and `predict` give.",
)
_BASE = "vllm.entrypoints.pooling.base.io_processor:PoolingIOProcessor"
_SCORING = "vllm.entrypoints.pooling.scoring.io_processor"
hijack.relies_on(
    *members(_BASE, "get_request_factory_online get_request_factory_offline render"),
    *members(f"{_SCORING}:CrossEncoderIOProcessor", "get_score_prompt _get_saved_chat_template"),
    f"{_SCORING}:BiEncoderIOProcessor._post_process",
    "vllm.config.model:ModelConfig._pooler_config_sources",
    "vllm.transformers_utils.config:get_sentence_transformers_module_file",
)


@hijack.around(
    "vllm.transformers_utils.config:get_pooling_config", signature="(model, revision=...)"
)
def get_pooling_config(proceed: Proceed, *, model: str, revision: str | None) -> object:
    return settings.pooling_defaults(model, revision) or proceed()


@hijack.around("vllm.config.model:ModelConfig._get_encoder_config", signature="(self)")
def before_pooling_defaults(proceed: Proceed, model: ModelConfig) -> object:
    # vLLM is about to fill in the user's object. The next model would take that for their choice.
    model.pooler_config = copy.copy(model.pooler_config)
    return proceed()


@hijack.around(f"{_BASE}.__init__", signature="(self, vllm_config, renderer, chat_template_config)")
def make_processor(proceed: Proceed, processor: PoolingIOProcessor) -> None:
    from hw_plugin.features.sentence_transformers import embedder_inputs, reranker_inputs

    proceed()
    if getattr(processor, "name", None) == "cross-encoder":
        reranker_inputs.attach(processor)
    else:
        embedder_inputs.attach(processor)
