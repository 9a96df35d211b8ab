"""Cuts a batch into two microbatches for two-batch overlap, and gives each its attention metadata.

Every rank works this out from the same inputs, and so makes the same cut. A cut may pass through a
prompt, whose second part then attends to the KV that its first part has just written.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from hw_plugin.layers.attention import HwAttentionMetadata


class Half(NamedTuple):
    tokens: slice
    requests: slice


def _halves(starts: np.ndarray, cut: int) -> tuple[Half, Half]:
    """Splits the batch at the token `cut`. A request that spans the cut is in both halves."""
    ends_first = np.searchsorted(starts, cut)
    begins_second = np.searchsorted(starts, cut, "right") - 1
    return (
        Half(slice(0, cut), slice(0, int(ends_first))),
        Half(slice(cut, int(starts[-1])), slice(int(begins_second), len(starts) - 1)),
    )


def view(whole: HwAttentionMetadata, half: Half) -> HwAttentionMetadata:
    starts = whole.query_start_loc[half.requests.start : half.requests.stop + 1]
    lengths = whole.seq_lens[half.requests]
    if left_out := int(starts[-1]) - half.tokens.stop:
        lengths = lengths.clone()
        lengths[-1] -= left_out
    return HwAttentionMetadata(
        starts.clamp(half.tokens.start, half.tokens.stop) - half.tokens.start,
        lengths,
        whole.block_table[half.requests],
        whole.slot_mapping[half.tokens],
    )


def _reads_from(reader: Half, writer: Half, whole: HwAttentionMetadata, block_size: int) -> bool:
    """Whether `reader` attends to blocks that `writer` fills in this step.

    That happens when the prefix cache hands a request blocks that another is only now computing.
    """
    earlier = (whole.seq_lens - whole.query_start_loc.diff())[reader.requests] // block_size
    table = whole.block_table[reader.requests, : int(earlier.max())]
    read = table[torch.arange(table.shape[1]) < earlier[:, None]]
    written = whole.slot_mapping[writer.tokens].numpy() // block_size
    return bool(np.isin(written, read.numpy()).any())


def choose(
    starts: np.ndarray, groups: Sequence[tuple[HwAttentionMetadata, int]]
) -> tuple[Half, Half] | None:
    """Returns the halves in the order in which they run, or None if no cut is safe.

    `starts` are the requests' first tokens. `groups` are each KV group's metadata and block size.

    The first is always a layer ahead, so the second may read what it writes, and not the reverse.
    """
    total, inner = int(starts[-1]), starts[1:-1]
    cuts = [int(inner[np.abs(2 * inner - total).argmin()])] if len(inner) else []
    # Halves as uneven as that would hide little, so a prompt is cut, as chunked prefill does.
    if total > 1 and not (cuts and total <= 4 * cuts[0] <= 3 * total):
        cuts.insert(0, total // 2)
    for cut in cuts:
        halves = _halves(starts, cut)
        for first, second in (halves, halves[::-1]) if cut in inner else (halves,):
            if not any(_reads_from(first, second, *group) for group in groups):
                return first, second
    return None
