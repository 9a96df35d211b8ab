"""Undoes the splitting, joining and reordering that llama.cpp's converter did to a layer's tensors.

Quantized tensors are LazyWeights, so moving their rows about costs nothing and changes no value.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from hw_plugin.quantization.gguf.configs.common import Config
from hw_plugin.quantization.gguf.container import File

# One layer's tensors, by their names within it.
Layer = dict[str, Tensor]
# These files have the two halves of each head's queries and keys in alternate rows.
_ALTERNATE_HALVES = {
    *("llama", "mistral3", "smollm3", "olmo", "granite", "granitemoe", "granitehybrid"),
    *("nemotron_h", "nemotron_h_moe"),
}
# The models that keep queries, keys and values in one matrix.
_ONE_QKV = ("phi3", "gpt2", "gpt_neox", "bloom", "nomic_bert")


def _change(layer: Layer, stem: str, change: Callable[[Tensor], Tensor]) -> None:
    for name in {stem, f"{stem}.weight", f"{stem}.bias"} & layer.keys():
        layer[name] = change(layer[name])


def _split(layer: Layer, whole: str, stems: str, sizes: list[int], dim: int = 0) -> None:
    for kind in ("weight", "bias"):
        if f"{whole}.{kind}" in layer:
            parts = layer.pop(f"{whole}.{kind}").split(sizes, dim)
            layer.update(zip((f"{stem}.{kind}" for stem in stems.split()), parts, strict=True))


def _join_gates(layer: Layer, suffix: str, alternate: bool = False) -> None:
    for kind, dim in (("weight", -2), ("bias", -1)):
        if f"ffn_gate{suffix}.{kind}" in layer:
            both = [layer.pop(f"ffn_{part}{suffix}.{kind}") for part in ("gate", "up")]
            joined = torch.stack(both, 2).flatten(1, 2) if alternate else torch.cat(both, dim)
            layer[f"ffn_gate_up{suffix}.{kind}"] = joined


def _unfuse(layer: Layer, config: Config) -> None:
    """The converter joins these only if it is asked to, or if it is recent."""
    is_delta_net = "ssm_a" in layer and "linear_key_head_dim" in config
    if not is_delta_net and config["model_type"] not in _ONE_QKV and "attn_qkv.weight" in layer:
        queries = layer["attn_output.weight"].shape[1] * (1 + ("linear_key_head_dim" in config))
        keys = (len(layer["attn_qkv.weight"]) - queries) // 2
        _split(layer, "attn_qkv", "attn_q attn_k attn_v", [queries, keys, keys])
    if (fused := layer.get("ffn_gate_up_exps.weight")) is not None:
        _split(layer, "ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps", [fused.shape[1] // 2] * 2, 1)
    if (fused := layer.get("attn_qkv_gate.weight")) is not None:
        values = layer["ssm_out.weight"].shape[1]
        _split(layer, "attn_qkv_gate", "attn_qkv attn_gate", [len(fused) - values, values])
    if (fused := layer.get("ssm_beta_alpha.weight")) is not None:
        _split(layer, "ssm_beta_alpha", "ssm_beta ssm_alpha", [len(fused) // 2] * 2)


def _regroup(values: Tensor, sizes: tuple[int, int, int], dim: int = 0, first: int = 0) -> Tensor:
    """Takes a dimension from `first` on as [-1, *sizes], and swaps the first two of `sizes`."""
    order = torch.arange(values.shape[dim])
    order[first:] = order[first:].view(-1, *sizes).transpose(1, 2).flatten()
    return values.index_select(dim, order)


def _delta_net(layer: Layer, config: Config) -> None:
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
            layer[name] = _regroup(layer[name], (each, groups, width), dim, first)


def _attention(layer: Layer, config: Config, file: File) -> None:
    model_type, head = config["model_type"], config["head_dim"]
    for stem in ("attn_q", "attn_k"):
        if file.architecture in _ALTERNATE_HALVES:
            _change(layer, stem, lambda rows: _regroup(rows, (head // 2, 2, 1)))
        if model_type == "glm4" and any(file.get(".rope.dimension_sections", [])):
            # The text model of a GLM that takes images has the opposite order in the file.
            order, turning = torch.arange(head), file.get(".rope.dimension_count", head)
            order[:turning] = _regroup(order[:turning], (2, turning // 2, 1))
            _change(layer, stem, functools.partial(_reorder_heads, order))
    if model_type in ("gpt_neox", "bloom"):  # These have all three for one head, then the next.
        heads = config["num_attention_heads"]
        _change(layer, "attn_qkv", lambda rows: _regroup(rows, (3, heads, head)))


def _reorder_heads(order: Tensor, rows: Tensor) -> Tensor:
    return rows.index_select(0, torch.arange(len(rows)).view(-1, len(order))[:, order].flatten())


def _recurrence(layer: Layer, config: Config) -> None:
    if "ssm_a" in layer:
        # Mamba-1 has a rate for each element of the state, and the others have one for each head.
        for stem in ("ssm_d", "ssm_norm", *["ssm_a"] * ("ssm_x.weight" not in layer)):
            _change(layer, stem, lambda values: values.flatten().clone())
        _change(layer, "ssm_a", lambda rates: (-rates).log())
        if "linear_key_head_dim" in config:
            _delta_net(layer, config)
    for name in {"ssm_conv1d.weight", "shortconv.conv.weight"} & layer.keys():
        layer[name] = layer[name].unsqueeze(1)


def rearrange(layer: Layer, config: Config, file: File) -> None:
    model_type = config["model_type"]
    _unfuse(layer, config)
    _attention(layer, config, file)
    _recurrence(layer, config)
    _change(layer, "ffn_gate_inp_shexp", lambda gate: gate.view(1, -1))
    if "attn_k_b.weight" in layer:
        halves = layer.pop("attn_k_b.weight").mT, layer.pop("attn_v_b.weight")
        layer["attn_kv_b.weight"] = torch.cat(halves, 1).flatten(0, 1)
    if model_type == "granitemoehybrid" and "ffn_down.weight" in layer:
        for part in ("gate", "up", "down"):
            layer[f"ffn_{part}_shexp.weight"] = layer.pop(f"ffn_{part}.weight")
    if model_type.startswith(("granitemoe", "gemma4", "gpt_oss", "llama4")):
        _join_gates(layer, "_exps", alternate=model_type == "gpt_oss")
    if model_type.startswith("granitemoe"):
        _join_gates(layer, "_shexp")
    # These hold some matrices with a row for each input.
    if model_type in ("gpt_oss", "llama4_text", "gpt2"):
        for name, tensor in layer.items():
            if name.endswith(".weight") and tensor.dim() == (2 if model_type == "gpt2" else 3):
                layer[name] = tensor.mT
