"""A vision model's mmproj file: its tower and projector, and how images are prepared for them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor

from hw_plugin.quantization.gguf import names, tokenizer
from hw_plugin.quantization.gguf.configs.common import Config
from hw_plugin.quantization.gguf.container import File
from hw_plugin.quantization.gguf.layout import Layer

# From the model's file, the mmproj file and the text model's configuration.
Describe = Callable[[File, File, Config], tuple[Config, Any]]


class Projector(NamedTuple):
    architectures: tuple[str, ...]  # Of the text models that it goes with.
    describe: Describe  # Gives the whole model's configuration, and its processor.
    text_prefix: str  # Takes the place of `model.`.
    tower_prefix: str
    names: dict[str, str]  # With # for a layer's number. Those of the tower start with a dot.


def _key(tower: File, name: str, *default: object) -> Any:
    return tower.get(f"clip.vision.{name}", *default)


def _pixels(tower: File) -> Config:
    return {name: _key(tower, name) for name in ("image_mean", "image_std")}


def _mlp_width(tower: File) -> int:
    return max(tower.shape("v.blk.0.ffn_up.weight"))


def _siglip(tower: File) -> Config:
    return {
        "hidden_size": _key(tower, "embedding_length"),
        "intermediate_size": _mlp_width(tower),
        "num_hidden_layers": _key(tower, "block_count"),
        "num_attention_heads": _key(tower, "attention.head_count"),
        "image_size": _key(tower, "image_size"),
        "patch_size": _key(tower, "patch_size"),
        "layer_norm_eps": _key(tower, "attention.layer_norm_epsilon"),
        "hidden_act": "gelu_pytorch_tanh",
    }


def _whole(model_type: str, name: str, text: Config, vision: Config, **more: object) -> Config:
    found = {"model_type": model_type, "architectures": [f"{name}ForConditionalGeneration"]}
    text = {key: value for key, value in text.items() if key != "architectures"}
    tied = {"tie_word_embeddings": text["tie_word_embeddings"]}
    return found | tied | {"text_config": text, "vision_config": vision, **more}


def _idefics3(file: File, tower: File, text: Config) -> tuple[Config, Any]:
    vision, factor = _siglip(tower), _key(tower, "projector.scale_factor")
    tile = vision["image_size"]
    images = hf.Idefics3ImageProcessor(
        size={"longest_edge": _key(tower, "preproc_image_size", 4 * tile)},
        max_image_size={"longest_edge": tile},
        **_pixels(tower),
    )
    tokens, length = tokenizer.build(file), (tile // vision["patch_size"] // factor) ** 2
    processor = hf.Idefics3Processor(images, tokens, length, tokens.chat_template)
    more = {"scale_factor": factor, "image_token_id": tokens.convert_tokens_to_ids("<image>")}
    return _whole("idefics3", "Idefics3", text, vision, pad_token_id=None, **more), processor


def _gemma3(file: File, tower: File, text: Config) -> tuple[Config, Any]:
    vision = _siglip(tower) | {"vision_use_head": False}
    side = vision["image_size"]
    length = (side // vision["patch_size"] // _key(tower, "projector.scale_factor", 4)) ** 2
    marks = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    named = {f"{name}_token": mark for name, mark in marks.items()}
    tokens = tokenizer.build(file, extra_special_tokens=named)
    images = hf.Gemma3ImageProcessor(size={"height": side, "width": side}, **_pixels(tower))
    processor = hf.Gemma3Processor(images, tokens, tokens.chat_template, image_seq_length=length)
    ids = {f"{name}_index": tokens.convert_tokens_to_ids(mark) for name, mark in named.items()}
    return _whole("gemma3", "Gemma3", text, vision, mm_tokens_per_image=length, **ids), processor


def _deepstack(tower: File) -> list[int]:
    return [n for n, is_used in enumerate(_key(tower, "is_deepstack_layers", [])) if is_used]


_QWEN_MODELS = {
    "qwen2vl": ("qwen2_5_vl", "Qwen2_5_VL"),
    "qwen3vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3vlmoe": ("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen35": ("qwen3_5", "Qwen3_5"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5Moe"),
}


def _qwen(file: File, tower: File, text: Config) -> tuple[Config, Any]:
    model_type, name = _QWEN_MODELS[file.architecture]
    patch, merge = _key(tower, "patch_size"), _key(tower, "spatial_merge_size", 2)
    vision = {
        "depth": _key(tower, "block_count"),
        "hidden_size": _key(tower, "embedding_length"),
        "intermediate_size": _mlp_width(tower),
        "num_heads": _key(tower, "attention.head_count"),
        "out_hidden_size": text["hidden_size"],
        "patch_size": patch,
        "spatial_merge_size": merge,
    }
    rope = text["rope_parameters"] | {"mrope_section": file.get(".rope.dimension_sections")[:3]}
    # A file may not say how few or how many tokens an image takes. These are Qwen's own bounds.
    if model_type == "qwen2_5_vl":
        period, fewest = _key(tower, "n_wa_pattern"), 4
        vision["fullatt_block_indexes"] = [*range(period - 1, vision["depth"], period)]
        vision["window_size"] = _key(tower, "window_size", 112)
        videos, processor = hf.Qwen2VLVideoProcessor, hf.Qwen2_5_VLProcessor
    else:
        rope["mrope_interleaved"], fewest = True, 64
        vision["num_position_embeddings"] = tower.shape("v.position_embd.weight")[0]
        vision["deepstack_visual_indexes"] = _deepstack(tower)
        videos, processor = hf.Qwen3VLVideoProcessor, hf.Qwen3VLProcessor
    area = (patch * merge) ** 2
    size = {
        "shortest_edge": _key(tower, "image_min_pixels", _key(tower, "shortest_edge", 0))
        or fewest * area,
        "longest_edge": _key(tower, "image_max_pixels", _key(tower, "longest_edge", 0))
        or 16384 * area,
    }
    sizes = {"patch_size": patch, "merge_size": merge, **_pixels(tower)}
    tokens = tokenizer.build(file)
    marks = {"vision_start": "", "vision_end": "", "image": "_pad", "video": "_pad"}
    ids = {
        f"{m}_token_id": tokens.convert_tokens_to_ids(f"<|{m}{pad}|>") for m, pad in marks.items()
    }
    text = text | {"model_type": f"{model_type}_text", "rope_parameters": rope}
    images = hf.Qwen2VLImageProcessor(size=size, **sizes)
    return (
        _whole(model_type, name, text, vision, **ids),
        processor(images, tokens, videos(**sizes), tokens.chat_template),
    )


_SIGLIP = names.table(
    "v.patch_embd=.embeddings.patch_embedding v.position_embd=.embeddings.position_embedding "
    "v.post_ln=.post_layernorm v.blk.#.attn_out=.encoder.layers.#.self_attn.out_proj "
    "v.blk.#.ln1=.encoder.layers.#.layer_norm1 v.blk.#.ln2=.encoder.layers.#.layer_norm2 "
    "v.blk.#.ffn_up=.encoder.layers.#.mlp.fc1 v.blk.#.ffn_down=.encoder.layers.#.mlp.fc2 "
    "mm.model.fc=model.connector.modality_projection.proj "
    "mm.input_projection.weight=multi_modal_projector.mm_input_projection_weight "
    "mm.soft_emb_norm=multi_modal_projector.mm_soft_emb_norm"
) | {f"v.blk.#.attn_{x}": f".encoder.layers.#.self_attn.{x}_proj" for x in "qkv"}
_QWEN = names.table(
    "v.patch_embd=.patch_embed.proj v.blk.#.ln1=.blocks.#.norm1 v.blk.#.ln2=.blocks.#.norm2 "
    "v.blk.#.attn_qkv=.blocks.#.attn.qkv v.blk.#.attn_out=.blocks.#.attn.proj"
)
_QWEN2_5 = _QWEN | names.table(
    "v.blk.#.ffn_gate=.blocks.#.mlp.gate_proj v.blk.#.ffn_up=.blocks.#.mlp.up_proj "
    "v.blk.#.ffn_down=.blocks.#.mlp.down_proj v.post_ln=.merger.ln_q "
    "mm.0=.merger.mlp.0 mm.2=.merger.mlp.2"
)
_QWEN3 = _QWEN | names.table(
    "v.blk.#.ffn_up=.blocks.#.mlp.linear_fc1 v.blk.#.ffn_down=.blocks.#.mlp.linear_fc2 "
    "v.position_embd=.pos_embed v.post_ln=.merger.norm mm.0=.merger.linear_fc1 "
    "mm.2=.merger.linear_fc2 v.deepstack.#.norm=.deepstack_merger_list.#.norm "
    "v.deepstack.#.fc1=.deepstack_merger_list.#.linear_fc1 "
    "v.deepstack.#.fc2=.deepstack_merger_list.#.linear_fc2"
)
PROJECTORS = {
    "idefics3": Projector(
        ("llama",), _idefics3, "model.text_model.", "model.vision_model", _SIGLIP
    ),
    "gemma3": Projector(
        ("gemma3",), _gemma3, "language_model.model.", "vision_tower.vision_model", _SIGLIP
    ),
    "qwen2.5vl_merger": Projector(("qwen2vl",), _qwen, "model.", "visual", _QWEN2_5),
    "qwen3vl_merger": Projector(
        tuple(_QWEN_MODELS)[1:], _qwen, "model.language_model.", "model.visual", _QWEN3
    ),
}


def projector_name(tower: File) -> str:
    return tower.get("clip.projector_type", None) or _key(tower, "projector_type", "unnamed")


def misfit(file: File, tower: File) -> str | None:
    """Why this mmproj file cannot serve that model, if it cannot."""
    if (name := projector_name(tower)) not in PROJECTORS:
        return f"its projector, {name}, is not one of {', '.join(PROJECTORS)}"
    same_width = _key(tower, "projection_dim") == file.get(".embedding_length")
    fits = same_width and file.architecture in PROJECTORS[name].architectures
    return None if fits else "it is for another model"


def _rearrange(tensors: Layer, is_qwen: bool) -> None:
    for name in [name for name in tensors if name.endswith("ffn_up.weight")]:
        stem = name.removesuffix("up.weight")
        if tensors[name].shape[0] < tensors[name].shape[1]:  # Older files have these the other way.
            for kind in ("weight", "bias"):
                up, down = f"{stem}up.{kind}", f"{stem}down.{kind}"
                tensors[up], tensors[down] = tensors[down], tensors[up]
    if "mm.soft_emb_norm.weight" in tensors:
        tensors["mm.soft_emb_norm.weight"] = tensors["mm.soft_emb_norm.weight"] - 1
    if is_qwen:
        patches = tensors["v.patch_embd.weight"]
        if (second_frame := tensors.pop("v.patch_embd.weight.1", None)) is not None:
            tensors["v.patch_embd.weight"] = torch.stack([patches, second_frame], 2)
        else:  # Ollama keeps both frames, and joins the outputs with the colours.
            tensors["v.patch_embd.weight"] = patches.unflatten(0, (-1, 3))
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [tensors.pop(name.replace("attn_q", f"attn_{x}")) for x in "qkv"]
            tensors[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)


def tower_weights(tower: File, tensors: Layer) -> Iterator[tuple[str, Tensor]]:
    projector = PROJECTORS[projector_name(tower)]
    _rearrange(tensors, projector.describe is _qwen)
    for name, tensor in tensors.items():
        number = ""
        if found := re.match(r"v\.(blk|deepstack)\.(\d+)", name):
            name, number = name.replace(found[2], "#", 1), found[2]
            if found[1] == "deepstack":  # transformers numbers these through.
                number = str(_deepstack(tower).index(int(number)))
        name = names.renamed(tower, name, projector.names).replace("#", number)
        yield projector.tower_prefix + name if name.startswith(".") else name, tensor
