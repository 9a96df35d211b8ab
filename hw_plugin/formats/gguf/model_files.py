"""Presents a GGUF file to vLLM: as a folder like any model's, and as the weights for that."""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gguf import ReaderTensor
from torch import Tensor
from vllm import envs

from hw_plugin import Refusal, logger
from hw_plugin.config import settings
from hw_plugin.formats import GGUF
from hw_plugin.formats.gguf import (
    Found,
    blocks,
    codebooks,
    families,
    locate,
    ollama_files,
    own_drafters,
    pooling,
    special_tokens,
    text_model,
    tokenizer,
    vision,
)
from hw_plugin.formats.gguf.container import File, refuse_file
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import VOCABULARY_MAP
from hw_plugin.formats.gguf.settings import Config

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


def _open(path: Path) -> tuple[File, File | None]:
    """Opens a model's file. Also returns its vision tower, if the same file holds one."""
    file = File(path)
    return file, ollama_files.translate(file)


def _towers(found: Found) -> Iterator[File]:
    for path in found.towers:
        try:
            yield File(path)
        except Refusal as refusal:
            logger.warning("%s It is ignored.", refusal)


def _tower(file: File, own: File | None, found: Found) -> File | None:
    kind = families.of(file).tower
    if isinstance(wanted := settings.mmproj(), Path):
        if cause := vision.misfit(file, tower := File(wanted), kind):
            refuse_file(wanted, cause, "Unset HW_PLUGIN_MMPROJ")
        return tower
    for tower in ([own] if own else _towers(found)) if wanted else ():
        cause = vision.misfit(file, tower, kind)
        # One folder may hold many models of the same width. Ollama's store says which is whose.
        if not cause and found.keys is None and tower.name not in ("", file.name):
            cause = "it names another model. If it is this one's, set HW_PLUGIN_MMPROJ to its path"
        if not cause:
            return tower
        logger.warning("%s is not used for images, as %s.", tower.path.name, cause)
    return None


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2))


def _own_drafter(file: File, found: Found, text: Config) -> Config:
    """Returns what the scheme says of the model's drafter, and counts MTP modules in `text`."""
    if not (drafter := own_drafters.find(file, found, text)):
        return {}
    if mtp := families.of(drafter).mtp:
        text[mtp.setting] = count = own_drafters.mtp_modules(drafter, text)
        return {"mtp": str(drafter.path), "mtp_modules": count}
    try:
        return {"drafter": drafter_settings(str(drafter.path))}
    except Refusal as refusal:
        logger.warning("%s It does not draft.", refusal)
        return {}


def _write_folder(
    file: File, tower: File | None, found: Found, folder: Path, with_tokenizer: bool
) -> None:
    architecture = families.of(file)
    text = text_model.configuration(file)
    drafts_by = architecture.drafts_by
    drafting = {"drafts_by": drafts_by} if drafts_by else _own_drafter(file, found, text)
    config = architecture.wrap(file, text)
    files = [file, *filter(None, [tower])]
    types = {
        tensor.tensor_type
        for each in files
        for name, tensor in each.tensors.items()
        if name != VOCABULARY_MAP
    }
    if unknown := [kind.name for kind in types if not blocks.can_read(kind)]:
        refuse_file(file.path, f"it has tensors of type {unknown[0]}", "Choose a file of a K type")
    if tower and architecture.tower:
        config, processor = architecture.tower.describe(file, tower, text)
        processor.save_pretrained(folder)
    elif with_tokenizer and not drafts_by:
        tokenizer.build(file).save_pretrained(folder)
    # An encoder has no KV cache to keep small.
    is_wide = architecture.is_encoder or {kind.name for kind in types} == {"F32"}
    scheme = {
        "quant_method": GGUF,
        "file": str(file.path),
        "mmproj": tower and str(tower.path),
        **drafting,
        "parts": [str(part) for part in dict.fromkeys(p for each in files for p in each.parts)],
        "suppressed_tokens": special_tokens.suppressed(file, text["vocab_size"]),
    }
    own = {"dtype": "float32" if is_wide else "bfloat16", "quantization_config": scheme}
    _write_json(folder / "config.json", config | own)
    sampling = {name: file.get(f"general.sampling.{key}", None) for key, name in _SAMPLING.items()}
    generation = {name: value for name, value in sampling.items() if value is not None}
    generation |= {"do_sample": True, "eos_token_id": special_tokens.ends_of_text(file) or None}
    _write_json(folder / "generation_config.json", generation)
    pooling.write_modules(file, folder, text)


def _keep(made: Path, root: Path) -> Path:
    """Moves a folder into `root`, named by its hash so that concurrent servers can share it."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, made.rglob("*"))):
        digest.update(path.read_bytes())
    folder = root / digest.hexdigest()[:16]
    try:
        made.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
    return folder


def folder_for(name: str, with_tokenizer: bool = True, **hub_options: object) -> str:
    """Returns a model folder for vLLM to load, whose config.json points to the GGUF file."""
    path = (found := locate.find(name, **hub_options)).path
    root = Path(envs.VLLM_CACHE_ROOT) / "hw_plugin" / "gguf"
    try:
        file, own_tower = _open(path)
        file.keys |= found.keys or {}
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as temporary:
            (made := Path(temporary) / "model").mkdir()
            _write_folder(file, _tower(file, own_tower, found), found, made, with_tokenizer)
            return str(_keep(made, root))
    except Refusal:
        raise
    except OSError as error:
        refuse_file(path, f"its configuration cannot be written ({error})", "Set VLLM_CACHE_ROOT")
    except Exception as error:  # Any value in a header may have any type, and any size.
        refuse_file(path, f"its header makes no sense ({error!r})", "Download or convert it again")


def drafts_by(folder: str) -> str | None:
    """Returns the method of speculation of a folder of ours, if its file only drafts."""
    config = json.loads(Path(folder, "config.json").read_text())
    return config["quantization_config"].get("drafts_by")


def drafter_settings(name: str, **hub_options: object) -> Config:
    """Returns vLLM's settings for speculation with this file: its folder, and any method."""
    method = drafts_by(folder := folder_for(name, True, **hub_options))
    return {"model": folder} | ({"method": method} if method else {})


def _tensors(file: File, chosen: Mapping[str, ReaderTensor] | None = None) -> Layer:
    expand = codebooks.should_expand(file.tensors.values())
    return {name: blocks.tensor_of(each, expand) for name, each in (chosen or file.tensors).items()}


def draft_weights(scheme: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights of a model's MTP modules, or of a file that only drafts."""
    if scheme.get("drafts_by"):
        yield from weights(scheme)
        return
    if not scheme.get("mtp"):
        refuse_file(Path(scheme["file"]), "it has no MTP layer", "Drop --speculative-config")
    files = {path: _open(Path(path))[0] for path in {scheme["file"], scheme["mtp"]}}
    file, config = files[scheme["mtp"]], text_model.configuration(files[scheme["file"]])
    tensors = _tensors(file, own_drafters.mtp_tensors(file, config))
    yield from own_drafters.mtp_weights(file, tensors, config)


def weights(scheme: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields a model's weights. `scheme` is the `quantization_config` in its folder."""
    (file, tower), prefix = _open(Path(scheme["file"])), "model."
    architecture = families.of(file)
    if scheme["mmproj"] and architecture.tower:
        if not tower or scheme["mmproj"] != scheme["file"]:
            tower = File(Path(scheme["mmproj"]))
        prefix = architecture.tower.text_prefix
        yield from vision.weights(tower, _tensors(tower), architecture.tower)
    aside = architecture.set_aside(file)
    body = {
        n: x
        for n, x in file.tensors.items()
        if n.removesuffix(".weight").removesuffix(".bias") not in aside
    }
    tensors = _tensors(file, body)
    for name, weight in text_model.weights(file, tensors, text_model.configuration(file)):
        if name.startswith("lm_head") and prefix.startswith("language_model."):
            name = f"language_model.{name}"
        yield re.sub(r"^model\.", prefix, name), weight
        file.release_pages()
