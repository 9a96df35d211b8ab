"""Experts that are split between data-parallel ranks, each of which has tokens of its own."""

from typing import cast

import torch
from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.forward_context import DPMetadata, get_forward_context

from hw_plugin.native import formats, library, ops
from hw_plugin.native.formats import Packed


def _experts(
    x: Tensor,
    up: Tensor,
    up_tag: int,
    down: Tensor,
    down_tag: int,
    inner: int,
    weights: Tensor,
    ids: Tensor,
    function: int,
    expert_map: Tensor | None,
) -> Tensor:
    """A break in a graph, because its sizes depend on the other ranks' batches."""
    if library.is_diverted():
        return torch.empty_like(x)
    group, counts = (
        get_dp_group(),
        cast(DPMetadata, get_forward_context().dp_metadata).num_tokens_across_dp_cpu,
    )
    start = int(counts[: group.rank_in_group].sum())
    own, parts = slice(start, start + len(x)), (x, weights, ids)
    # A sum with the others' zeros gathers batches of any sizes. float32 holds all three exactly.
    widths = [part.shape[1] for part in parts]
    mine = torch.zeros(int(counts.sum()), sum(widths), dtype=torch.float32)
    torch.cat(parts, 1, out=mine[own])
    gathered = group.all_reduce(mine).split(widths, 1)
    x, weights, ids = (whole.to(part.dtype) for whole, part in zip(gathered, parts, strict=True))
    stacks = Packed(up, formats.table()[up_tag]), Packed(down, formats.table()[down_tag])
    partial = ops.experts(x, *stacks, inner, weights, ids, ops.Activation(function), expert_map)
    return group.all_reduce(partial)[own].clone()


_library = torch.library.Library("hw_plugin", "FRAGMENT")
_library.define(f"lockstep_experts{torch.library.infer_schema(_experts, mutates_args=())}")
_library.impl("lockstep_experts", _experts, "CPU")


def experts(x: Tensor, up: Packed, down: Packed, *rest: object) -> Tensor:
    """As ops.experts, for ranks that each hold some of the experts."""
    return torch.ops.hw_plugin.lockstep_experts(x, *up.arguments(), *down.arguments(), *rest)
