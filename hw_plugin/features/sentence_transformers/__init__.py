"""Serves a model that sentence-transformers saved as that library runs it.

vLLM reads only three of its pooling modes, and skips whatever else it does not know. settings.py
reads the saved files, pooler.py builds what follows the last layer, and embedder_inputs.py and
reranker_inputs.py prepare the texts. A model that needs none of this keeps vLLM's own objects.
"""

from hw_plugin.config.features import Feature
from hw_plugin.config.vllm_types import VllmConfig


def _defaults(config: VllmConfig) -> None:
    from hw_plugin.features.sentence_transformers import settings

    if config.model_config:
        settings.configure(config.model_config)


SAVED_SETTINGS = Feature("what sentence-transformers saved", defaults=_defaults)
