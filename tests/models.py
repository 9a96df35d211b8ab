"""Fills the Hugging Face cache with the real models of models.txt, each at its pinned commit.

vLLM's own download lists a repository by commit, which a mirror that holds only `main` cannot
answer. Each file can still be had by name, and vLLM then finds it in the cache.

As a program, it takes the kinds of model to fetch: python -m tests.models test full
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files, model_info

_ROWS = [line.split() for line in Path(__file__).with_suffix(".txt").read_text().splitlines()[1:]]
COMMITS = {model: commit for commit, _, model in _ROWS}


def fetch(models):
    """Stops if a model has moved on, since the tests load it by name, as users do."""
    for model in models:
        if (latest := model_info(model).sha) != COMMITS[model]:
            sys.exit(f"{model} is now at {latest}. Review the change, and pin it in models.txt.")
        for name in list_repo_files(model):
            if name.endswith((".json", ".txt", ".model", ".jinja", ".safetensors")):
                hf_hub_download(model, name)  # As `main`, which is how a test finds it offline.


if __name__ == "__main__":
    fetch(model for _, kind, model in _ROWS if kind in sys.argv[1:])
