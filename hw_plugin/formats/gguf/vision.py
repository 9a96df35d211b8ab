"""What the vision encoders in mmproj files have in common."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hw_plugin.formats.gguf import names
from hw_plugin.formats.gguf.architecture import Tower
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, named

# A mean and a deviation of one half for each colour.
HALVES = [0.5] * 3, [0.5] * 3
SIGLIP = table(
    "v.patch_embd=.embeddings.patch_embedding v.position_embd=.embeddings.position_embedding "
    "v.post_ln=.post_layernorm v.blk.#.attn_out=.encoder.layers.#.self_attn.out_proj "
    "v.blk.#.ln1=.encoder.layers.#.layer_norm1 v.blk.#.ln2=.encoder.layers.#.layer_norm2 "
    "v.blk.#.ffn_up=.encoder.layers.#.mlp.fc1 v.blk.#.ffn_down=.encoder.layers.#.mlp.fc2"
) | {f"v.blk.#.attn_{x}": f".encoder.layers.#.self_attn.{x}_proj" for x in "qkv"}


def key(tower: File, name: str, *default: object) -> Any:
    return tower.get(f"clip.vision.{name}", *default)


def pixels(tower: File) -> Config:
    return {name: key(tower, name) for name in ("image_mean", "image_std")}


def mlp_width(tower: File) -> int:
    return max(tower.shape("v.blk.0.ffn_up.weight"))


def siglip(tower: File) -> Config:
    return {
        "hidden_size": key(tower, "embedding_length"),
        "intermediate_size": mlp_width(tower),
        "num_hidden_layers": key(tower, "block_count"),
        "num_attention_heads": key(tower, "attention.head_count"),
        "image_size": key(tower, "image_size"),
        "patch_size": key(tower, "patch_size"),
        "layer_norm_eps": key(tower, "attention.layer_norm_epsilon"),
        "hidden_act": "gelu_pytorch_tanh",
    }


def whole(model_type: str, name: str, text: Config, vision: Config, **more: object) -> Config:
    found = named(model_type, f"{name}ForConditionalGeneration")
    text = {key: value for key, value in text.items() if key != "architectures"}
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    return found | tied | {"text_config": text, "vision_config": vision, **more}


def misfit(file: File, tower: File, own: Tower | None) -> str | None:
    """Returns why this mmproj file cannot serve the model, whose kind of tower is `own`."""
    name = tower.get("clip.projector_type", None) or key(tower, "projector_type", "unnamed")
    if not own or name != own.projector:
        return f"its projector, {name}, is not one that we can run with {file.architecture}"
    same_width = key(tower, "projection_dim") == file.get(".embedding_length")
    return None if same_width else "it is for another model"


def weights(tower: File, tensors: Layer, own: Tower) -> Iterator[tuple[str, Tensor]]:
    for name in [name for name in tensors if name.endswith("ffn_up.weight")]:
        stem = name.removesuffix("up.weight")
        if tensors[name].shape[0] < tensors[name].shape[1]:  # Older files have these the other way.
            for kind in ("weight", "bias"):
                up, down = f"{stem}up.{kind}", f"{stem}down.{kind}"
                tensors[up], tensors[down] = tensors[down], tensors[up]
    own.rearrange(tensors, tower)
    for name, tensor in tensors.items():
        number = ""
        if found := re.match(r"v\.\w+\.(\d+)\.", name):
            name, number = name.replace(found[1], "#", 1), found[1]
        name = names.renamed(tower, name, own.names).replace("#", number)
        yield own.prefix + name if name.startswith(".") else name, tensor
