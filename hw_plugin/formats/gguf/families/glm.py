"""GLM 4 and 4.5."""

import functools

import torch
from torch import Tensor

from hw_plugin.formats.gguf import keys, layout, names
from hw_plugin.formats.gguf.architecture import APPENDED_MTP, Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.layout import Layer
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, named, partly_rotary, routing

TITLE = "GLM 4 and 4.5"


def _glm4(file: File, config: Config) -> Config:
    found = named("glm4", "Glm4ForCausalLM") | partly_rotary(file, config)
    return found | {"partial_rotary_factor": found["rope_parameters"]["partial_rotary_factor"]}


def _glm4_moe(file: File, config: Config) -> Config:
    keys.expect(file, ".expert_gating_func", 0, 2)
    found = _glm4(file, config) | named("glm4_moe", "Glm4MoeForCausalLM")
    return found | routing(file, "sigmoid") | {"use_qk_norm": file.has("attn_q_norm.weight")}


def _unpair_rotary(layer: Layer, config: Config, file: File) -> None:
    """Reorders queries and keys for a GLM that takes images, whose file has the opposite order."""
    if any(file.get(".rope.dimension_sections", [])):
        order = torch.arange(head := config["head_dim"])
        turning = file.get(".rope.dimension_count", head)
        order[:turning] = layout.regroup(order[:turning], (2, turning // 2, 1))
        for stem in ("attn_q", "attn_k"):
            layout.change(layer, stem, functools.partial(_reorder_heads, order))


def _reorder_heads(order: Tensor, rows: Tensor) -> Tensor:
    return rows.index_select(0, torch.arange(len(rows)).view(-1, len(order))[:, order].flatten())


_GLM4 = table(
    "ffn_up=mlp.gate_up_proj post_attention_norm=post_self_attn_layernorm "
    "post_ffw_norm=post_mlp_layernorm"
)

ARCHITECTURES = {
    "glm4": Architecture(_glm4, _GLM4, (layout.split_qkv, _unpair_rotary), has_drafts=True),
    "glm4moe": Architecture(_glm4_moe, names.SHARED_EXPERTS, has_drafts=True, mtp=APPENDED_MTP),
}
