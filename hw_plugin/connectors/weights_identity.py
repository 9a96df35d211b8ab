"""What a model's KV depends on besides its name and type, for the keys of shared caches."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from vllm.config import VllmConfig

from hw_plugin.config import default_dtype
from hw_plugin.config.kv_cache_dtype import has_eight_bits
from hw_plugin.quantization import ONLINE

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt"}
# A file is read in this many places at most, so that a large one costs 16 MiB.
_SAMPLES, _SAMPLE_BYTES = 4096, 4096


def options(config: VllmConfig) -> dict[str, str]:
    """The flags that change the weights. Those at their defaults are left out."""
    model = config.model_config
    overrides = model.hf_overrides
    found = {
        "revision": model.revision != "main" and model.revision,
        # A published checkpoint's format goes with its name.
        "quantization": model.quantization in ONLINE and model.quantization,
        "random_weights": config.load_config.load_format == "dummy",
        "hf_overrides": getattr(overrides, "__qualname__", overrides),
        "float16_weights": default_dtype.halves_weights(model),
        # Otherwise the cache's own type tells this.
        "activations": has_eight_bits(config) and model.dtype,
    }
    return {name: str(value) for name, value in found.items() if value}


def _add_samples(digest: hashlib._Hash, file: Path) -> None:
    size = file.stat().st_size
    digest.update(f"{file.name} {size}".encode())
    with file.open("rb") as opened:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            digest.update(os.pread(opened.fileno(), _SAMPLE_BYTES, offset))


def of_files(files: Iterable[Path]) -> str:
    result = hashlib.sha256()
    for file in files:
        _add_samples(result, file)
    return result.hexdigest()[:16]


def digest(config: VllmConfig) -> str:
    """Of the options and the checkpoint. Copies of a folder agree, whatever their files' dates."""
    model, found = config.model_config, options(config)
    # A branch moves, so a hub model goes by the commit that it pointed to.
    found["revision"] = getattr(model.revision, "resolved", model.revision) or ""
    result = hashlib.sha256(repr(sorted(found.items())).encode())
    folder = Path(model.model)
    for file in sorted(folder.iterdir()) if folder.is_dir() else ():
        if file.suffix in _WEIGHT_SUFFIXES or file.name == "config.json":
            _add_samples(result, file)
    return result.hexdigest()[:16]
