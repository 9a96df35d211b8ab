"""Which weights a server holds, from the files that its loader reads."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from blake3 import blake3
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.utils import filter_repo_objects

from hw_plugin.config.vllm_types import LoadConfig, ModelConfig
from hw_plugin.formats import GGUF
from hw_plugin.formats.checkpoints import readers
from hw_plugin.host import Host

# The weights, and the configuration and code that say what they mean.
_SUFFIXES = {".safetensors", ".bin", ".pt", ".json", ".py"}
# The values of --load-format that read nothing but the model's own files.
_SAFETENSORS = "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"
_SHARDED = "sharded_state", "runai_streamer_sharded"
_FROM_FILES = "auto", "dummy", "mistral", "pt", *_SAFETENSORS, *_SHARDED


def of_files(files: Iterable[Path]) -> str:
    """Returns a digest of every byte. A file's time and place do not count, so copies agree."""
    # With AUTO, the threads are one pool for the process, and a forked engine would wait for ever.
    digest = blake3(max_threads=Host().threads())
    for file in files:
        digest.update(f"{file.name} {file.stat().st_size}".encode(errors="replace"))
        digest.update_mmap(file)
    return digest.hexdigest(16)


def load_format(load: LoadConfig) -> str:
    """Returns the user's --load-format, without the prefix that selects our loader."""
    return load.load_format.rpartition(":")[2]


def moved_to(path: str) -> dict[str, object]:
    """Returns the fields of a ModelConfig that change when it is pointed at another checkpoint."""
    # The revision and any object storage belong to the old checkpoint.
    return {"model": str(path), "model_weights": "", "revision": None}


def why_unknown(model: ModelConfig, load: LoadConfig) -> str | None:
    """Returns why the weights' contents cannot be known, if the configuration shows it."""
    if model.model_weights:
        return "they stream from object storage, where they can change under the same address"
    if load_format(load) not in _FROM_FILES:
        return f"--load-format {load_format(load)} does not read them from the model's files"
    return None


def _folder(name: str, revision: str | None) -> Path | None:
    """Returns the local folder, or None on Hugging Face's hub. ModelScope's have no commit."""
    from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

    folder = Path(maybe_download_from_modelscope(name, revision) or name)
    return folder if folder.is_dir() else None


def _files(folder: Path) -> list[Path]:
    found = {file for file in folder.iterdir() if file.suffix in _SUFFIXES}
    for index in folder.glob("*.index.json"):  # It may list files in subfolders.
        listed = json.loads(index.read_bytes()).get("weight_map", {})
        found |= {folder / name for name in listed.values()}
    return sorted(filter(Path.is_file, found))


def _local_files(model: ModelConfig) -> list[Path]:
    folder = _folder(model.model, model.revision)
    parts = readers.stored_scheme(model)["parts"] if model.quantization == GGUF else ()
    return [*_files(folder), *map(Path, parts)] if folder else []


def _commit(name: str, revision: str | None, load: LoadConfig) -> str | None:
    """Returns the commit that the revision pointed to when the model was fetched, if known."""
    if re.fullmatch("[0-9a-f]{40}", resolved := getattr(revision, "resolved", revision) or ""):
        return resolved
    config = try_to_load_from_cache(name, "config.json", load.download_dir, revision)
    return Path(config).parent.name if isinstance(config, str) else None


def of_checkpoint(model: ModelConfig, load: LoadConfig) -> str | None:
    """Returns the digest of a local model or the commit of one on the hub, if either is known."""
    if why_unknown(model, load):
        return None
    files = _local_files(model)
    return of_files(files) if files else _commit(model.model, model.revision, load)


def of_repository(
    name: str, revision: str | None, load: LoadConfig, subfolder: str | None = None
) -> str | None:
    """Returns the digest or commit of a folder or repository that is not the model's own."""
    folder = _folder(name, revision)
    return of_files(_files(folder / (subfolder or ""))) if folder else _commit(name, revision, load)


def of_secondary(built: object, model: ModelConfig, load: LoadConfig) -> Iterator[str | None]:
    """Yields the digest or commit of each other source of a built model's weights."""
    for source in getattr(built, "secondary_weights", ()):
        name, revision = source.model_or_path, source.revision
        if name != model.model or (source.subfolder and _folder(name, revision)):
            yield of_repository(name, revision, load, source.subfolder)


def state(model: ModelConfig) -> list[object]:
    """Returns a value that changes whenever one of a local model's files does."""
    found = ((file, file.stat()) for file in _local_files(model))
    return [(file, each.st_ino, each.st_size, each.st_mtime_ns) for file, each in found]


def choice(model: ModelConfig, load: LoadConfig) -> object:
    """Returns what makes the loader read other files of the checkpoint than by default, if any."""
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    def chosen(format: str) -> set[str]:
        loader = DefaultModelLoader(LoadConfig(load_format=format))
        try:
            return {*loader._prepare_weights(str(folder), None, None, True, None)[1]}
        except RuntimeError:  # The folder has no such files.
            return set()

    if (format := load_format(load)) == "dummy" or why_unknown(model, load):
        return None
    if format in _SHARDED:
        return format, load.model_loader_extra_config.get("pattern")
    if not (folder := _folder(model.model, model.revision)):
        if not [*filter_repo_objects(["model.safetensors"], ignore_patterns=load.ignore_patterns)]:
            return format, load.ignore_patterns
        return None if format in ("auto", *_SAFETENSORS) else format
    same = chosen("safetensors" if format == "runai_streamer" else format) == chosen("auto")
    return None if same else format
