"""GGUF files. vLLM is given a folder with the configuration and the tokenizer that a file
describes, and the file's tensors under transformers' names.
"""

from pathlib import Path
from typing import NamedTuple

# A key of our own, for the system prompt that a model in Ollama's store may have.
SYSTEM_PROMPT = "ollama.system"


class Found(NamedTuple):
    """The files that a model's name resolves to."""

    path: Path
    towers: list[Path]  # The mmproj files that may go with it.
    keys: dict[str, object] | None = None  # What Ollama's store says beside the file.
    drafter: Path | None = None  # The file that Ollama's store has for drafts.
