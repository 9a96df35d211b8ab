"""What the plugin adds to vLLM's registries, in every process."""

import functools
from types import ModuleType

import wrapt

_MODELS = {
    "JambaForCausalLM": "hw_plugin.models.jamba:JambaForCausalLM",
    # vLLM knows Phi-MoE only by its publisher's spelling, and transformers saves it under this one.
    "PhimoeForCausalLM": "vllm.model_executor.models.phimoe:PhiMoEForCausalLM",
    # vLLM serves RoBERTa's masked model as an embedder, but would have this one generate.
    "XLMRobertaForMaskedLM": "vllm.model_executor.models.roberta:RobertaEmbeddingModel",
}
_ENCODERS = {"MPNet": "mpnet", "DistilBert": "distilbert", "DebertaV2": "deberta"}
# sentence-transformers' checkpoints often keep the name of the masked model that they began as.
_HEADS = {
    **dict.fromkeys(("Model", "ForMaskedLM"), "Embedder"),
    "ForSequenceClassification": "SequenceClassifier",
    "ForTokenClassification": "TokenClassifier",
}
_MODELS |= {
    family + suffix: f"hw_plugin.models.{module}:{kind}"
    for family, module in _ENCODERS.items()
    for suffix, kind in _HEADS.items()
}
# vLLM's own class for each of these needs a GPU, or cannot read what transformers saves.
_THROUGH_TRANSFORMERS = "Afmoe", "Flint", "HYV3", "LongcatFlash"
_MIXTURE = "vllm.model_executor.models.transformers:TransformersMoEForCausalLM"


def _add_quantization(module: ModuleType) -> None:
    from hw_plugin.weights import methods

    methods.register_own()


def _add_models(module: ModuleType) -> None:
    for name in _MODELS.keys() - module.ModelRegistry.get_supported_archs():
        module.ModelRegistry.register_model(name, _MODELS[name])
    for family in _THROUGH_TRANSFORMERS:
        module.ModelRegistry.register_model(f"{family}ForCausalLM", _MIXTURE)


@functools.cache
def register() -> None:
    from hw_plugin.catalog import FEATURES  # It imports torch, which listing the hijacks need not.

    # Plugins load while vLLM is still importing itself.
    for feature in FEATURES:
        for module, add in feature.on_import.items():
            wrapt.register_post_import_hook(add, module)
    wrapt.register_post_import_hook(_add_models, "vllm.model_executor.models.registry")
    wrapt.register_post_import_hook(_add_quantization, "vllm.model_executor.layers.quantization")
