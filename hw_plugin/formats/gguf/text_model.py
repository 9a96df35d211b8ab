"""Reads a file's text model through its architecture: the configuration, and the weights."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor

from hw_plugin.formats.gguf import families, keys, layout, names, pooling
from hw_plugin.formats.gguf.container import File, refuse_file
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.settings import Config, common_settings, is_classifier

_RANK = 4  # llama.cpp's number for a reranker's pooling.
# The decoders that vLLM can run with every token seeing every other.
_BIDIRECTIONAL = ("llama", "mistral", "qwen2", "qwen3", "apertus")


def _direction(file: File, own: Config) -> Config:
    keys.expect(file, ".pooling_type", *pooling.MODES, *[_RANK] * is_classifier(own))
    if families.of(file).drafts_by:
        return {}
    if families.of(file).is_encoder:
        keys.expect(file, ".attention.causal", False)
    elif own["model_type"] not in _BIDIRECTIONAL or not file.get(".pooling_type", 0):
        keys.expect(file, ".attention.causal", True)
    elif not file.get(".attention.causal", True):
        return {"is_causal": False}
    return {}


def configuration(file: File) -> Config:
    """Returns the config.json that the file was converted from."""
    architecture, config = families.of(file), common_settings(file)
    if not architecture.has_drafts:
        keys.expect(file, ".nextn_predict_layers", 0)
        if any(name.startswith(f"blk.{config['num_hidden_layers']}.") for name in file.tensors):
            refuse_file(file.path, "it has more layers than its header says", "Download it again")
    own = architecture.describe(file, config)
    config |= own | _direction(file, own)
    keys.refuse_unread(file, config)
    return config


def _unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    start, is_stack, end = name.partition("*")
    if is_stack:
        yield from ((f"{start}{n}{end}", matrix) for n, matrix in enumerate(tensor.unbind()))
    else:
        yield name, tensor


def with_plain_norms(file: File, tensors: Layer) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors, less the 1 that the converter added to some families' norms."""
    adds_one = families.of(file).adds_one_to_norms
    for name, tensor in tensors.items():
        is_shifted = adds_one and name.endswith("norm.weight") and "ssm_" not in name
        yield name, tensor.float() - 1 if is_shifted else tensor


def layer_weights(
    file: File, layer: Layer, path: str, config: Config, known: Mapping[str, str]
) -> Iterator[tuple[str, Tensor]]:
    """Yields one layer's tensors, as transformers lays them out, under `path`."""
    for step in (layout.split_gates, *families.of(file).rearrange):
        step(layer, config, file)
    for name, tensor in layer.items():
        yield from _unstacked(f"{path}.{names.renamed(file, name, known)}", tensor)


def weights(file: File, tensors: Layer, config: Config) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors as transformers names them and lays them out."""
    architecture = families.of(file)
    known, prefix = {**names.USUAL, **architecture.names}, architecture.prefix(config)
    layers: dict[int, Layer] = defaultdict(dict)
    for name, tensor in with_plain_norms(file, tensors):
        if found := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
            layers[int(found[1])][found[2]] = tensor
        elif not name.startswith("rope_"):  # Those are in the configuration.
            rows = tensor.view(-1, config["hidden_size"]) if "token_types" in name else tensor
            yield from _unstacked(prefix + names.renamed(file, name, known), rows)
    for number in range(config["num_hidden_layers"]):
        path = f"{prefix}{known['blk']}.{number}"
        yield from layer_weights(file, layers.pop(number, {}), path, config, known)
    yield from architecture.more_weights(file, config).items()
