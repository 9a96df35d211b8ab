"""Finds what drafts for a GGUF model: its MTP modules, or a network in a file that goes with it."""

import re
from collections.abc import Iterator

from gguf import ReaderTensor
from torch import Tensor

from hw_plugin import logger
from hw_plugin.formats.gguf import Found, families, names, ollama_files, text_model
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.settings import Config

# llama.cpp's converter gives the first name, and Gemma's publisher the second.
_SIDECAR = re.compile(r"(^|[-_.])(mtp|assistant)[-_.].*gguf$", re.IGNORECASE)
_COPIES = "nextn.embed_tokens.", "nextn.shared_head_head."  # Of the model's own tables.


def mtp_modules(file: File, config: Config) -> int:
    """Returns how many MTP modules the file holds, for the model with this configuration."""
    first = config["num_hidden_layers"]
    if not families.of(file).mtp:
        return 0
    if file.architecture.startswith("qwen35") and "mtp.layers.0.attn_norm.weight" in file.mtp:
        return 1
    blocks = range(first, first + len(file.tensors))
    return next(n for n in blocks if f"blk.{n}.nextn.eh_proj.weight" not in file.tensors) - first


def _drafts_for(file: File, other: File, config: Config, is_named: bool) -> bool:
    """Returns whether `other` is a drafter for `file`. `is_named` says that it was meant to be."""
    if other.architecture == file.architecture:
        return bool(mtp_modules(other, config)) and (is_named or other.name == file.name)
    fits = other.get(".embedding_length_out", 0) == config["hidden_size"]
    is_assistant = other.architecture == f"{file.architecture}-assistant" and fits
    return bool(families.of(other).drafts_by) and (is_named or is_assistant)


def find(file: File, found: Found, config: Config) -> File | None:
    """Returns the file that holds the model's drafter: its own, or one that goes with it."""
    if mtp_modules(file, config):
        return file
    is_ollamas = found.keys is not None  # Its store says which file is whose.
    beside = (path for path in file.path.parent.glob("*") if _SIDECAR.search(path.name))
    for path in filter(None, [found.drafter] if is_ollamas else sorted({*beside} - {file.path})):
        try:
            ollama_files.translate(other := File(path))
            if _drafts_for(file, other, config, is_ollamas):
                return other
        except Exception as error:  # Whatever is wrong with that file, the model can run.
            logger.warning("%s does not draft, since it cannot be read: %s", path.name, error)
    return None


def _ollamas_module(file: File, tensors: Layer, config: Config) -> Iterator[tuple[str, Tensor]]:
    """Yields the module of an older Ollama, which renamed only the tensors that any layer has."""
    layer = {}
    for name, tensor in tensors.items():
        inner = name.removeprefix("mtp.layers.0.")
        if inner == name or inner.startswith("mlp.experts."):
            yield name, tensor
        else:
            layer[inner] = tensor
    known = {**names.USUAL, **families.of(file).names}
    yield from text_model.layer_weights(file, layer, "mtp.layers.0", config, known)


def mtp_tensors(file: File, config: Config) -> dict[str, ReaderTensor]:
    """Returns the file's tensors that belong to its MTP modules."""
    blocks = range(first := config["num_hidden_layers"], first + mtp_modules(file, config))
    prefixes = tuple(f"blk.{n}." for n in blocks)
    return {name: x for name, x in file.tensors.items() if name.startswith(prefixes)} or file.mtp


def mtp_weights(file: File, tensors: Layer, config: Config) -> Iterator[tuple[str, Tensor]]:
    """Yields the MTP modules' tensors as a checkpoint names them."""
    architecture = families.of(file)
    mtp = architecture.mtp
    assert mtp
    if "mtp.fc.weight" in tensors:
        yield from _ollamas_module(file, tensors, config)
        return
    shared = {name: path for name, path in mtp.names.items() if not path.startswith(".")}
    inner = {name: path[1:] for name, path in mtp.names.items() if name not in shared}
    for index in range(mtp_modules(file, config)):
        block, layer = config["num_hidden_layers"] + index, {}
        for whole_name, tensor in text_model.with_plain_norms(file, tensors):
            name = whole_name.removeprefix(f"blk.{block}.")
            if name.rpartition(".")[0] in shared:
                if not index:  # The converter repeats them in each block.
                    yield names.renamed(file, name, shared), tensor
            elif name != whole_name and not name.startswith(_COPIES):
                layer[name] = tensor
        path = mtp.layer.format(index=index, block=block)
        known = {**names.USUAL, **architecture.names, **inner}
        yield from text_model.layer_weights(file, layer, path, config, known)
