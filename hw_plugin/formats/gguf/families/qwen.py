"""Every generation of Qwen: dense, with experts, with a gated delta net, and with images."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from hw_plugin.formats.gguf import keys, layout, pooling, state_spaces, tokenizer, vision
from hw_plugin.formats.gguf.architecture import Architecture, Mtp, Ollama, Tower
from hw_plugin.formats.gguf.container import File, refuse_file
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import (
    Config,
    expert_sizes,
    is_classifier,
    layers_with,
    named,
    partly_rotary,
)
from hw_plugin.models import qwen3_reranker

TITLE = "Qwen 2 to 3.5, Qwen3-Reranker"


def _delta_net(file: File, config: Config) -> Config:
    is_linear = layers_with(file, "ssm_a")
    keys.expect(file, ".ssm.v_head_reordered", file.architecture != "qwen3next")
    return partly_rotary(file, config) | {
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "linear_conv_kernel_dim": file.get(".ssm.conv_kernel"),
        "linear_key_head_dim": file.get(".ssm.state_size"),
        "linear_num_key_heads": file.get(".ssm.group_count"),
        "linear_num_value_heads": file.get(".ssm.time_step_rank"),
        "linear_value_head_dim": file.get(".ssm.inner_size") // file.get(".ssm.time_step_rank"),
    }


def _qwen(model_type: str, architecture: str) -> Callable[[File, Config], Config]:
    def read(file: File, config: Config) -> Config:
        found = named(model_type, architecture) | {
            "norm_topk_prob": file.get(".norm_top_k_prob", model_type != "qwen2_moe")
        }
        if shared := file.first("ffn_down_shexp.weight"):
            found["shared_expert_intermediate_size"] = shared[1]
        if file.has("ssm_conv1d.weight"):
            found |= _delta_net(file, config)
        return found | expert_sizes(file, "num_experts", "moe_intermediate_size")

    return read


def _is_reranker(file: File) -> bool:
    """Whether it has a reranker's head or, since older converters left that out, its name."""
    return (
        qwen3_reranker.is_named(file.get("general.name", "")) or "cls.output.weight" in file.tensors
    )


def _qwen3(file: File, config: Config) -> Config:
    found = _qwen("qwen3", "Qwen3ForCausalLM")(file, config)
    if not _is_reranker(file):
        return found
    if file.get(pooling.LABELS, ["yes", "no"]) != ["yes", "no"]:
        refuse_file(file.path, "its labels are not yes and no", "Use the original checkpoint")
    own = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {0: "LABEL_0"}}
    return found | own | {qwen3_reranker.MARK: True, "use_sep_token": False}


def _reranker_head(file: File, config: Config) -> dict[str, Tensor]:
    if not is_classifier(config):
        return {}
    if "cls.output.weight" in file.tensors:
        yes, no = pooling.floats(file, "cls.output.weight")
    else:
        name = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
        rows = [*map(file.get("tokenizer.ggml.tokens").index, ("yes", "no"))]
        yes, no = pooling.floats(file, name, rows)
    # The sigmoid of this is the share of "yes" in a softmax over the two.
    return {"score.weight": (yes - no)[None]}


def _restore_gate(layer: Layer, config: Config, file: File) -> None:
    layout.change(layer, "ffn_gate_inp_shexp", lambda gate: gate.view(1, -1))


def _regroup_heads(layer: Layer, config: Config) -> None:
    groups, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    each, keys = config["linear_num_value_heads"] // groups, groups * config["linear_key_head_dim"]
    if config["model_type"] == "qwen3_next":
        if "attn_gate.weight" in layer:  # transformers has all four for one group, then the next.
            parts = layer.pop("attn_qkv.weight").split([keys, keys, groups * each * size])
            grouped = [
                x.unflatten(0, (groups, -1)) for x in (*parts, layer.pop("attn_gate.weight"))
            ]
            layer["ssm_in.weight"] = torch.cat(grouped, 1).flatten(0, 1)
        return
    # The file has the first value head of every group, then the second, and so on.
    for stems, width, dim, first in (
        ("attn_qkv ssm_conv1d", size, 0, 2 * keys),
        ("attn_gate", size, 0, 0),
        ("ssm_beta ssm_alpha ssm_a ssm_dt", 1, 0, 0),
        ("ssm_out", size, 1, 0),
    ):
        for name in [name for name in layer if name.partition(".")[0] in stems.split()]:
            layer[name] = layout.regroup(layer[name], (each, groups, width), dim, first)


def _restore_hybrid(layer: Layer, config: Config, file: File) -> None:
    if "ssm_a" not in layer:
        return layout.split_qkv(layer, config, file, is_gated=True)
    if (fused := layer.get("attn_qkv_gate.weight")) is not None:
        values = layer["ssm_out.weight"].shape[1]
        layout.split(layer, "attn_qkv_gate", "attn_qkv attn_gate", [len(fused) - values, values])
    if (fused := layer.get("ssm_beta_alpha.weight")) is not None:
        layout.split(layer, "ssm_beta_alpha", "ssm_beta ssm_alpha", [len(fused) // 2] * 2)
    state_spaces.restore(layer, config, file)
    _regroup_heads(layer, config)


def _deepstack(tower: File) -> list[int]:
    return [n for n, is_used in enumerate(vision.key(tower, "is_deepstack_layers", [])) if is_used]


_MODELS_WITH_IMAGES = {
    "qwen2vl": ("qwen2_5_vl", "Qwen2_5_VL"),
    "qwen3vl": ("qwen3_vl", "Qwen3VL"),
    "qwen3vlmoe": ("qwen3_vl_moe", "Qwen3VLMoe"),
    "qwen35": ("qwen3_5", "Qwen3_5"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5Moe"),
}


def _with_images(file: File, tower: File, text: Config) -> tuple[Config, Any]:
    model_type, name = _MODELS_WITH_IMAGES[file.architecture]
    patch, merge = vision.key(tower, "patch_size"), vision.key(tower, "spatial_merge_size", 2)
    encoder = {
        "depth": vision.key(tower, "block_count"),
        "hidden_size": vision.key(tower, "embedding_length"),
        "intermediate_size": vision.mlp_width(tower),
        "num_heads": vision.key(tower, "attention.head_count"),
        "out_hidden_size": text["hidden_size"],
        "patch_size": patch,
        "spatial_merge_size": merge,
    }
    rope = text["rope_parameters"] | {"mrope_section": file.get(".rope.dimension_sections")[:3]}
    # A file may not say how few or how many tokens an image takes. These are Qwen's own bounds.
    if model_type == "qwen2_5_vl":
        period, fewest = vision.key(tower, "n_wa_pattern"), 4
        encoder["fullatt_block_indexes"] = [*range(period - 1, encoder["depth"], period)]
        encoder["window_size"] = vision.key(tower, "window_size", 112)
        videos, processor = hf.Qwen2VLVideoProcessor, hf.Qwen2_5_VLProcessor
    else:
        rope["mrope_interleaved"], fewest = True, 64
        encoder["num_position_embeddings"] = tower.shape("v.position_embd.weight")[0]
        encoder["deepstack_visual_indexes"] = _deepstack(tower)
        videos, processor = hf.Qwen3VLVideoProcessor, hf.Qwen3VLProcessor
    area = (patch * merge) ** 2
    size = {
        "shortest_edge": vision.key(
            tower, "image_min_pixels", vision.key(tower, "shortest_edge", 0)
        )
        or fewest * area,
        "longest_edge": vision.key(tower, "image_max_pixels", vision.key(tower, "longest_edge", 0))
        or 16384 * area,
    }
    sizes = {"patch_size": patch, "merge_size": merge, **vision.pixels(tower)}
    tokens = tokenizer.build(file)
    marks = {"vision_start": "", "vision_end": "", "image": "_pad", "video": "_pad"}
    ids = {
        f"{m}_token_id": tokens.convert_tokens_to_ids(f"<|{m}{pad}|>") for m, pad in marks.items()
    }
    text = text | {"model_type": f"{model_type}_text", "rope_parameters": rope}
    images = hf.Qwen2VLImageProcessor(size=size, **sizes)
    return (
        vision.whole(model_type, name, text, encoder, **ids),
        processor(images, tokens, videos(**sizes), tokens.chat_template),
    )


def _restore_tower(tensors: Layer, tower: File) -> None:
    patches = tensors["v.patch_embd.weight"]
    if (second_frame := tensors.pop("v.patch_embd.weight.1", None)) is not None:
        tensors["v.patch_embd.weight"] = torch.stack([patches, second_frame], 2)
    else:  # Ollama keeps both frames, and joins the outputs with the colours.
        tensors["v.patch_embd.weight"] = patches.unflatten(0, (-1, 3))
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{x}")) for x in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)
    for number, layer in enumerate(_deepstack(tower)):  # transformers numbers these through.
        for name in [name for name in tensors if name.startswith(f"v.deepstack.{layer}.")]:
            tensors[name.replace(str(layer), str(number), 1)] = tensors.pop(name)


def _assume_sections(file: File, written_as: str) -> None:
    file.assume({".rope.dimension_sections": [24, 20, 20]})


_QWEN = table(
    "ffn_gate_shexp=mlp.shared_expert.gate_proj ffn_up_shexp=mlp.shared_expert.up_proj "
    "ffn_down_shexp=mlp.shared_expert.down_proj ffn_gate_inp_shexp=mlp.shared_expert_gate "
    "attn_qkv=linear_attn.in_proj_qkv attn_gate=linear_attn.in_proj_z "
    "ssm_beta=linear_attn.in_proj_b ssm_alpha=linear_attn.in_proj_a ssm_ba=linear_attn.in_proj_ba "
    "ssm_in=linear_attn.in_proj_qkvz ssm_conv1d=linear_attn.conv1d ssm_a=linear_attn.A_log "
    "ssm_dt.bias=linear_attn.dt_bias ssm_norm=linear_attn.norm ssm_out=linear_attn.out_proj"
)

_TOWER = table(
    "v.patch_embd=.patch_embed.proj v.blk.#.ln1=.blocks.#.norm1 v.blk.#.ln2=.blocks.#.norm2 "
    "v.blk.#.attn_qkv=.blocks.#.attn.qkv v.blk.#.attn_out=.blocks.#.attn.proj"
)

_TOWER2_5 = _TOWER | table(
    "v.blk.#.ffn_gate=.blocks.#.mlp.gate_proj v.blk.#.ffn_up=.blocks.#.mlp.up_proj "
    "v.blk.#.ffn_down=.blocks.#.mlp.down_proj v.post_ln=.merger.ln_q "
    "mm.0=.merger.mlp.0 mm.2=.merger.mlp.2"
)

_TOWER3 = _TOWER | table(
    "v.blk.#.ffn_up=.blocks.#.mlp.linear_fc1 v.blk.#.ffn_down=.blocks.#.mlp.linear_fc2 "
    "v.position_embd=.pos_embed v.post_ln=.merger.norm mm.0=.merger.linear_fc1 "
    "mm.2=.merger.linear_fc2 v.deepstack.#.norm=.deepstack_merger_list.#.norm "
    "v.deepstack.#.fc1=.deepstack_merger_list.#.linear_fc1 "
    "v.deepstack.#.fc2=.deepstack_merger_list.#.linear_fc2"
)

_VISION2_5 = Tower("qwen2.5vl_merger", _with_images, "model.", "visual", _TOWER2_5, _restore_tower)
_VISION3 = Tower(
    "qwen3vl_merger", _with_images, "model.language_model.", "model.visual", _TOWER3, _restore_tower
)
_CLIP_PIXELS = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_OLLAMA = Ollama(splitting="qwen2")


def _plain(model_type: str, name: str, **more: Any) -> Architecture:
    own: dict[str, Any] = {"rearrange": (layout.split_qkv, _restore_gate), "ollama": _OLLAMA}
    return Architecture(_qwen(model_type, f"{name}ForCausalLM"), _QWEN, **own | more)


_MTP = Mtp(
    "mtp_num_hidden_layers",
    "mtp.layers.{index}",
    table(
        "nextn.eh_proj=mtp.fc nextn.enorm=mtp.pre_fc_norm_embedding "
        "nextn.hnorm=mtp.pre_fc_norm_hidden nextn.shared_head_norm=mtp.norm"
    ),
)
_HYBRID = {
    "rearrange": (_restore_hybrid, _restore_gate),
    "adds_one_to_norms": True,
    "has_drafts": True,
    "mtp": _MTP,
}
_VL3 = {"tower": _VISION3, "ollama": Ollama("", "qwen2", _assume_sections, vision.HALVES)}
_QWEN35 = _HYBRID | {"tower": _VISION3, "ollama": Ollama(splitting="qwen35", pixels=vision.HALVES)}
ARCHITECTURES = {
    "qwen2": _plain("qwen2", "Qwen2"),
    "qwen2moe": _plain("qwen2_moe", "Qwen2Moe"),
    "qwen2vl": _plain(
        "qwen2", "Qwen2", tower=_VISION2_5, ollama=Ollama("qwen25vl", "qwen2", pixels=_CLIP_PIXELS)
    ),
    "qwen3": Architecture(
        _qwen3,
        set_aside=lambda file: ("cls.output", "output") * _is_reranker(file),
        more_weights=_reranker_head,
        ollama=_OLLAMA,
    ),
    "qwen3moe": _plain("qwen3_moe", "Qwen3Moe"),
    "qwen3vl": _plain("qwen3", "Qwen3", **_VL3),
    "qwen3vlmoe": _plain("qwen3_moe", "Qwen3Moe", **_VL3),
    "qwen3next": _plain("qwen3_next", "Qwen3Next", **_HYBRID),
    "qwen35": _plain("qwen3_5_text", "Qwen3_5", **_QWEN35),
    "qwen35moe": _plain("qwen3_5_moe_text", "Qwen3_5Moe", **_QWEN35),
}
