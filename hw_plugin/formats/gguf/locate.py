"""Tells which GGUF file a model's name means, and fetches it from the hub if it is there."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub.utils import httpx

from hw_plugin import Refusal
from hw_plugin.formats.gguf import Found, ollama_store
from hw_plugin.host.hub import cached_files

_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+)\s*:\s*([\w.-]+)")
# A repository may also have drafts and calibration data, under the same types as its models.
_NOT_A_MODEL = re.compile(r"imatrix|mtp-|eagle3-|dflash-|dspark-")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)


def _local(name: str) -> Path:
    return Path(name if os.path.exists(name) else os.path.expanduser(name.strip())).absolute()


def is_gguf(name: str) -> bool:
    """Tells whether a name means a GGUF file. Ollama's have no extension, so it reads the magic."""
    if os.path.isfile(path := _local(name)) and os.access(path, os.R_OK):
        with path.open("rb") as file:
            if file.read(4) == b"GGUF":
                return True
    is_named = name.strip().lower().endswith(".gguf") or _ON_HUB.fullmatch(name.strip())
    is_named = is_named or ollama_store.NAME.fullmatch(name.strip())
    return bool(is_named) and not os.path.isdir(path)


def is_mmproj(name: str) -> bool:
    return "mmproj" in name.lower() and name.lower().endswith(".gguf")


def choose(files: list[str], tag: str) -> list[str]:
    """Picks from a repository's files the parts of the model of type `tag`, then one mmproj."""
    models = [name for name in files if name.lower().endswith(".gguf") and not is_mmproj(name)]
    # Some publishers have such a word in the name of every model, as in `-MTP-` or `-imatrix-`.
    leading = [name for name in models if not _NOT_A_MODEL.match(PurePosixPath(name).name.lower())]
    leading = leading or models  # A drafter may have a repository to itself.
    models = [
        name for name in leading if not _NOT_A_MODEL.search(PurePosixPath(name).name)
    ] or leading
    ending = (
        rf"(^|[-._/]){re.escape(tag.lower().removesuffix('.gguf'))}(-\d{{5}}-of-\d{{5}})?\.gguf$"
    )
    parts = sorted(name for name in models if re.search(ending, name.lower()))
    # Q4_K_M also ends UD-Q4_K_M, and the shorter name is the one meant.
    firsts = sorted((name for name in parts if not _LATER_PART.search(name)), key=len)
    if not firsts:
        offered = sorted(
            PurePosixPath(name).name for name in models if not _LATER_PART.search(name)
        )
        raise Refusal(
            f"That repository has no GGUF file of type {tag}. It has: {', '.join(offered)}."
        )
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", firsts[0], flags=re.IGNORECASE)
    towers = sorted(filter(is_mmproj, files), key=lambda name: ("f16" not in name.lower(), name))
    return [name for name in parts if name.startswith(stem)] + towers[:1]


def _download(repository: str, tag: str, **options: Any) -> Found:
    try:
        if hub.is_offline_mode():
            files = cached_files(repository, **options)
        else:
            asked = {name: options[name] for name in ("revision", "token")}
            files = hub.list_repo_files(repository, **asked)
        chosen = choose(files, tag)
        paths = [Path(hub.hf_hub_download(repository, name, **options)) for name in chosen]
    except (OSError, httpx.HTTPError) as error:
        cause = str(error).strip().splitlines()[0]
        raise Refusal(
            f"Cannot fetch {repository} ({cause}). Check its name, and HF_TOKEN."
        ) from error
    return Found(paths[0], [path for path in paths if is_mmproj(path.name)])


def needs_download(name: str) -> bool:
    """Tells whether the name means a GGUF file on the hub, and its repository has none cached."""
    found = _ON_HUB.fullmatch(name.strip())
    if not found or _local(name).exists() or ollama_store.NAME.fullmatch(name.strip()):
        return False
    try:
        choose(cached_files(found[1]), found[2])
    except (Refusal, OSError):
        return True
    return False


def find(name: str, **hub_options: object) -> Found:
    if not (path := _local(name)).exists():
        if found := ollama_store.NAME.fullmatch(name.strip()):
            return ollama_store.find(found[1])
        if found := _ON_HUB.fullmatch(name.strip()):
            return _download(found[1], found[2], **hub_options)
    beside = sorted(path.parent.glob("*")) if path.is_file() else []
    return Found(path, [other for other in beside if is_mmproj(other.name) and other != path])
