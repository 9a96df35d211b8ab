"""Gives a model's pooler the modules that were saved after its last layer."""

from collections.abc import Iterator
from typing import Any, cast

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.activations import LambdaPoolerActivation
from vllm.model_executor.layers.pooler.seqwise import (
    ClassifierPoolerHead,
    EmbeddingPoolerHead,
    SequencePooler,
)

from hw_plugin.features.sentence_transformers import layers, settings
from hw_plugin.features.sentence_transformers.pooling import Pooling
from hw_plugin.features.sentence_transformers.settings import Saved

_TOKENS, _SENTENCE = "token_embeddings", "sentence_embedding"


def _problems(saved: Saved) -> Iterator[str]:
    for module in saved.modules:
        yield from module.unknown()
    yield from (f"{mode} pooling" for mode in saved.modes if mode not in settings.MODE_FLAGS)
    if (task := saved.transformer.get("transformer_task")) not in (None, "feature-extraction"):
        yield f"embeddings from the task {task}"
    text = saved.transformer.get("modality_config", {}).get("text", {})
    method, output = text.get("method", "forward"), text.get("method_output_name")
    is_last_layer = method == "forward" and output in (None, "last_hidden_state")
    if not is_last_layer and method != "get_text_features":  # CLIP's, which vLLM gives too.
        yield f"embeddings from the output {output} of {method}"
    # The modules must form one chain, in which each reads what the one before it wrote.
    current = saved.transformer.get("module_output_name", _TOKENS)
    for module in saved.modules[1:]:
        reads = _TOKENS if module.kind == "Pooling" else _SENTENCE
        reads = module.config.get("module_input_name", reads)
        if module.kind == "Transformer" or reads != current:
            yield f"a module {module.kind} that reads {reads} after {current}"
            return
        writes = _SENTENCE if module.kind == "Pooling" else reads
        current = module.config.get("module_output_name") or writes
    if saved.modes and current != ("scores" if saved.is_reranker else _SENTENCE):
        yield f"a last module that writes {current}"


def _add_modules(pooler: Any, saved: Saved, model: ModelConfig) -> None:
    """Adds the saved modules to vLLM's embedding pooler, whose head truncates and normalizes."""
    kinds = [module.kind for module in saved.modules]
    split = kinds.index("Pooling") if saved.modes else 0
    stages = saved.modules[1:split], saved.modules[split + 1 : -saved.ends_normalized or None]
    per_token, per_text = (
        [layers.build(module, model) for module in stage if module.kind != "Dropout"]
        for stage in stages
    )
    # vLLM knows nothing of the width of several modes together, and would refuse such a size.
    if (size := saved.options.get("truncate_dim") or 0) > model.embedding_size:
        per_text.append(layers.Truncate(size))
    pooler.head.projector = nn.Sequential(*per_text) if per_text else None
    is_users = model._pooler_config_sources.get("seq_pooling_type") == "user"
    if saved.modes and not (saved.vllm_mode or is_users):
        pooler.pooling = Pooling(saved.modes)
    if per_token:
        pooler.pooling = layers.PerToken(
            nn.Sequential(*per_token), pooler.pooling, model.head_dtype
        )


def _as_reranker(embedder: Any, model: ModelConfig) -> SequencePooler:
    config = model.pooler_config
    assert config
    calibration = config.logit_mean, config.logit_sigma
    head = ClassifierPoolerHead(embedder.head.projector, *calibration, model.head_dtype)
    return SequencePooler(embedder.pooling, head)


def install(built: nn.Module, model: ModelConfig) -> None:
    """Adds the saved modules to a model's pooler, or raises Refusal if we cannot run them.

    An architecture that has its own pooler keeps it.
    """
    if not (saved := settings.of(model)) or type(built.pooler) is not DispatchPooler:
        return
    poolers = cast(dict[str, Any], built.pooler.poolers_by_task)
    if type(getattr(poolers.get("embed"), "head", None)) is EmbeddingPoolerHead:
        settings.refuse_parts(*_problems(saved))
        _add_modules(poolers["embed"], saved, model)
        if saved.is_reranker:
            poolers = {"classify": _as_reranker(poolers["embed"], model)}
            built.pooler = DispatchPooler(cast(Any, poolers))
    elif saved.is_reranker and saved.config_of("LogitScore") is None:
        first, *others = saved.modules
        settings.refuse_parts(
            *first.unknown(), *(f"the module {x.kind} after a classifier" for x in others)
        )
    else:
        return
    if saved.is_reranker and "classify" in poolers:
        # vLLM would go by `problem_type`, and take a softmax of several labels for a sigmoid.
        activation = layers.activation(saved.options.get("activation_fn"))
        poolers["classify"].head.activation = LambdaPoolerActivation(activation)
