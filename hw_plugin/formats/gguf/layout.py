"""Undoes the splitting, joining and reordering that llama.cpp's converter did to a layer's tensors.

Quantized tensors are LazyWeights, so moving their rows about costs nothing and changes no value.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.settings import Config

# One layer's tensors, by their names within it.
Layer = dict[str, Tensor]

# Changes one layer's tensors in place.
Step = Callable[[Layer, Config, File], None]


def change(layer: Layer, stem: str, function: Callable[[Tensor], Tensor]) -> None:
    for name in {stem, f"{stem}.weight", f"{stem}.bias"} & layer.keys():
        layer[name] = function(layer[name])


def split(layer: Layer, whole: str, stems: str, sizes: list[int], dim: int = 0) -> None:
    for kind in ("weight", "bias"):
        if f"{whole}.{kind}" in layer:
            parts = layer.pop(f"{whole}.{kind}").split(sizes, dim)
            layer.update(zip((f"{stem}.{kind}" for stem in stems.split()), parts, strict=True))


def regroup(values: Tensor, sizes: tuple[int, int, int], dim: int = 0, first: int = 0) -> Tensor:
    """Takes a dimension from `first` on as [-1, *sizes], and swaps the first two of `sizes`."""
    order = torch.arange(values.shape[dim])
    order[first:] = order[first:].view(-1, *sizes).transpose(1, 2).flatten()
    return values.index_select(dim, order)


def split_qkv(layer: Layer, config: Config, file: File, is_gated: bool = False) -> None:
    """Splits the QKV matrix that recent converters fuse. Any gate stays with the queries."""
    if "attn_qkv.weight" in layer:
        queries = layer["attn_output.weight"].shape[1] * (1 + is_gated)
        keys = (len(layer["attn_qkv.weight"]) - queries) // 2
        split(layer, "attn_qkv", "attn_q attn_k attn_v", [queries, keys, keys])


def split_gates(layer: Layer, config: Config, file: File) -> None:
    """Splits the experts' gate and up projections, which the converter can be asked to fuse."""
    if (fused := layer.get("ffn_gate_up_exps.weight")) is not None:
        split(layer, "ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps", [fused.shape[1] // 2] * 2, 1)


def join_gates(
    layer: Layer, config: Config, file: File, suffix: str = "_exps", alternate: bool = False
) -> None:
    """Fuses the experts' gate and up projections, end to end or in alternate rows."""
    for kind, dim in (("weight", -2), ("bias", -1)):
        if f"ffn_gate{suffix}.{kind}" in layer:
            both = [layer.pop(f"ffn_{part}{suffix}.{kind}") for part in ("gate", "up")]
            joined = torch.stack(both, 2).flatten(1, 2) if alternate else torch.cat(both, dim)
            layer[f"ffn_gate_up{suffix}.{kind}"] = joined


def unpair_halves(layer: Layer, config: Config, file: File) -> None:
    """Separates the halves of each head's queries and keys, which the file interleaves."""
    for stem in ("attn_q", "attn_k"):
        change(layer, stem, lambda rows: regroup(rows, (config["head_dim"] // 2, 2, 1)))


def transpose_experts(layer: Layer, config: Config, file: File) -> None:
    """Transposes each expert's matrices to [inputs, outputs]."""
    layer.update({name: tensor.mT for name, tensor in layer.items() if tensor.dim() == 3})
