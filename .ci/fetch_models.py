"""Fills the Hugging Face cache with the real models that `make test` loads.

vLLM's own download lists a repository by commit, which a mirror that holds only `main` cannot
answer. Each file can still be had by name, and vLLM then finds it in the cache.
"""

from huggingface_hub import hf_hub_download, list_repo_files, model_info

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "openai-community/gpt2",
    "openai/whisper-tiny",
    "openai/whisper-tiny.en",
    "sentence-transformers/all-MiniLM-L6-v2",
]

for model in MODELS:
    commit = model_info(model).sha  # vLLM looks under this one.
    for name in list_repo_files(model):
        if name.endswith((".json", ".txt", ".model", ".jinja", ".safetensors")):
            hf_hub_download(model, name, revision=commit)
