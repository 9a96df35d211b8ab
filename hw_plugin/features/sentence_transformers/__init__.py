"""Serves a model that sentence-transformers saved as that library runs it.

vLLM reads only three of its pooling modes, and skips whatever else it does not know. settings.py
reads the saved files, pooler.py builds what follows the last layer, and embedder_inputs.py and
reranker_inputs.py prepare the texts. A model that needs none of this keeps vLLM's own objects.
"""
