"""Experts that are split between data-parallel ranks, each of which has tokens of its own."""

import torch
from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.forward_context import get_forward_context

from hw_plugin.native import library, ops


def _experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    inner: int,
    weights: Tensor,
    ids: Tensor,
    function: int,
    places: Tensor | None,
) -> Tensor:
    """A break in a graph, because its sizes depend on the other ranks' batches."""
    if library.is_diverted():
        return torch.empty_like(x)
    group, counts = get_dp_group(), get_forward_context().dp_metadata.num_tokens_across_dp_cpu
    start = int(counts[: group.rank_in_group].sum())
    own, parts = slice(start, start + len(x)), (x, weights, ids)
    # A sum with the others' zeros gathers batches of any sizes. float32 holds all three exactly.
    widths = [part.shape[1] for part in parts]
    mine = torch.zeros(int(counts.sum()), sum(widths), dtype=torch.float32)
    torch.cat(parts, 1, out=mine[own])
    gathered = group.all_reduce(mine).split(widths, 1)
    x, weights, ids = (whole.to(part.dtype) for whole, part in zip(gathered, parts, strict=True))
    partial = ops.experts(x, up, down, inner, weights, ids, ops.Activation(function), places)
    return group.all_reduce(partial)[own].clone()


_library = torch.library.Library("hw_plugin", "FRAGMENT")
_library.define(f"lockstep_experts{torch.library.infer_schema(_experts, mutates_args=())}")
_library.impl("lockstep_experts", _experts, "CPU")

# As ops.experts.
experts = torch.ops.hw_plugin.lockstep_experts
