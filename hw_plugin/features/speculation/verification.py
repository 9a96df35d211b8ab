"""Puts drafts in a step, and keeps those that the model would have drawn itself.

Each position is drawn exactly as plain decoding would draw it, and a draft stands if it equals that
draw. So the output is the same with any drafts, and there is no rejection sampling.
"""

import numpy as np
import torch
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.states import CPURequestState

from hw_plugin.features.speculation.network import positions_of

Drafts = dict[str, list[int]]


def add_drafts(batch: InputBatch, drafts: Drafts, requests: CPURequestState) -> None:
    """Feeds each request's drafts after its last token, and asks for logits at all of them."""
    counts = np.array([1 + len(drafts.get(name, ())) for name in batch.req_ids])
    firsts, ids = batch.query_start_loc_np[1:] - counts, batch.input_ids.numpy()
    last_sampled = requests.last_sampled_tokens.numpy()[batch.idx_mapping_np, 0]
    for name, first, count, last in zip(batch.req_ids, firsts, counts, last_sampled, strict=True):
        if count > 1:
            ids[first : first + count] = last, *drafts[name]
    batch.logits_indices = torch.from_numpy(positions_of(firsts, counts))
    batch.cu_num_logits_np = np.cumsum([0, *counts], dtype=np.int32)
    batch.cu_num_logits = torch.from_numpy(batch.cu_num_logits_np)
    batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(counts))
    batch.expanded_local_pos = torch.from_numpy(positions_of(0 * counts, counts)).int()


def accept(output: SamplerOutput, batch: InputBatch, drafts: Drafts) -> dict[int, int]:
    """Turns a token for each row of logits into the tokens that each request keeps.

    Returns the request's place in the batch, for each row that counts.
    """
    drawn, starts = output.sampled_token_ids.flatten().tolist(), batch.cu_num_logits_np.tolist()
    tokens = np.zeros((batch.num_reqs, np.diff(starts).max()), np.int64)
    kept, rejected = output.num_sampled.numpy(), output.num_rejected.numpy()
    owners: dict[int, int] = {}
    for place, (name, start) in enumerate(zip(batch.req_ids, starts, strict=False)):
        guessed, count = drafts.get(name, ()), 1
        while count <= len(guessed) and guessed[count - 1] == drawn[start + count - 1]:
            count += 1
        tokens[place, :count] = drawn[start : start + count]
        owners |= dict.fromkeys(range(start, start + count), place)
        if guessed:
            kept[place], rejected[place] = count, 1 + len(guessed) - count
    output.sampled_token_ids = torch.from_numpy(tokens)
    if output.num_nans is not None:
        totals = output.num_nans.new_zeros(batch.num_reqs)
        output.num_nans = totals.index_add_(
            0, torch.tensor([*owners.values()]), output.num_nans[[*owners]]
        )
    return owners
