"""Which weights a server holds, for the keys of whatever it shares with other servers."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from blake3 import blake3
from huggingface_hub import try_to_load_from_cache

from hw_plugin.config.model import TRAILER_BYTES, halves_weights, has_eight_bits
from hw_plugin.quantization import GGUF, readers

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# The weights, and the configuration and code that say what they mean.
_SUFFIXES = {".safetensors", ".bin", ".pt", ".json", ".py"}


def of_files(files: Iterable[Path]) -> str:
    """From every byte. A file's time and place do not count, so copies agree."""
    digest = blake3(max_threads=blake3.AUTO)
    for file in files:
        digest.update(f"{file.name} {file.stat().st_size}".encode(errors="replace"))
        digest.update_mmap(file)
    return digest.hexdigest(16)


def _files(folder: Path) -> list[Path]:
    found = {file for file in folder.iterdir() if file.suffix in _SUFFIXES}
    for index in folder.glob("*.index.json"):  # It may list files in subfolders.
        found |= {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
    return sorted(filter(Path.is_file, found))


def of_checkpoint(model: ModelConfig) -> str | None:
    """The commit of a model on the hub, or the digest of a local one."""
    if not (folder := Path(model.model)).is_dir():
        # A branch moves, so this is the commit that it pointed to when the model was fetched.
        config = try_to_load_from_cache(model.model, "config.json", revision=model.revision)
        if isinstance(config, str):
            return Path(config).parent.name
        return getattr(model.revision, "resolved", model.revision)
    parts = readers.stored_scheme(model)["parts"] if model.quantization == GGUF else ()
    return of_files([*_files(folder), *map(Path, parts)])


def digest(config: VllmConfig) -> str:
    """Of the checkpoint, and of the flags that change its weights."""
    model = config.model_config
    factors = {
        "checkpoint": of_checkpoint(model),
        "object_storage": model.model_weights,
        "quantization": model.quantization,
        "random_weights": config.load_config.load_format == "dummy",
        "hf_overrides": getattr(model.hf_overrides, "__qualname__", model.hf_overrides),
        "float16_weights": halves_weights(model),
        # Otherwise the cache's own type tells the activations' type, and the layout of a token.
        "activations": has_eight_bits(config) and (model.dtype, TRAILER_BYTES),
    }
    return hashlib.sha256(repr(factors).encode()).hexdigest()[:32]
