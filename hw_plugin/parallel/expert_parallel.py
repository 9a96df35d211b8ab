"""Experts that are split between data-parallel ranks, each of which has tokens of its own."""

from typing import cast

import torch
from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.forward_context import DPMetadata, get_forward_context

from hw_plugin.native import library


def _experts(x: Tensor, weights: Tensor, ids: Tensor, layer_name: str) -> Tensor:
    """Runs the experts across the ranks. A graph break, as sizes depend on the others' batches."""
    if library.is_diverted():
        return torch.empty_like(x)
    group, context = get_dp_group(), get_forward_context()
    layer = context.no_compile_layers[layer_name].routed_experts
    counts = cast(DPMetadata, context.dp_metadata).num_tokens_across_dp_cpu
    # Where the routing weights go on the input, a token has a row for each of its experts.
    counts = counts * (layer.top_k // ids.shape[1])
    start = int(counts[: group.rank_in_group].sum())
    own, parts = slice(start, start + len(x)), (x, weights, ids)
    # A sum with the others' zeros gathers batches of any sizes. float32 holds all three exactly.
    widths = [part.shape[1] for part in parts]
    mine = torch.zeros(int(counts.sum()), sum(widths), dtype=torch.float32)
    torch.cat(parts, 1, out=mine[own])
    gathered = group.all_reduce(mine).split(widths, 1)
    x, weights, ids = (whole.to(part.dtype) for whole, part in zip(gathered, parts, strict=True))
    partial = layer.quant_method.run_own_experts(layer, x, weights, ids)
    return group.all_reduce(partial)[own].clone()


_library = torch.library.Library("hw_plugin", "FRAGMENT")
_library.define(f"lockstep_experts{torch.library.infer_schema(_experts, mutates_args=())}")
_library.impl("lockstep_experts", _experts, "CPU")

experts = torch.ops.hw_plugin.lockstep_experts
