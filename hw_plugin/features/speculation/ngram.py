"""Drafts what followed the last time that a request's latest tokens appeared in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from hw_plugin.features.speculation.drafter import Drafter

if TYPE_CHECKING:
    from vllm.v1.worker.cpu.states import CPURequestState

    from hw_plugin.features.speculation.budget import Budget, Proposal

# A draft's grade is the length of the match that it would continue, up to this.
_LONGEST = 16


def find_match(tokens: np.ndarray, shortest: int, longest: int) -> tuple[int, int]:
    """Returns the end and length of the longest earlier copy of the last tokens, or (0, 0).

    Of equally long copies, the latest wins.
    """
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    if not len(ends):
        return 0, 0
    while length < longest:
        longer = ends[ends >= length]
        longer = longer[tokens[longer - length] == tokens[-1 - length]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return (int(ends[-1]) + 1, length) if length >= shortest else (0, 0)


class NgramDrafter(Drafter):
    priors = tuple(length / (length + 3) for length in range(_LONGEST + 1))

    def __init__(self, requests: CPURequestState, shortest: int, longest: int) -> None:
        self._tokens, self._totals = requests.all_token_ids.numpy(), requests.total_len.numpy()
        # Looking further back than asked only grades the match, and breaks ties.
        self._lengths = shortest, max(longest, _LONGEST)
        self._vocabulary = requests.vocab_size

    def propose(self, proposals: Sequence[Proposal], budget: Budget, *_: object) -> None:
        for proposal in proposals:
            tokens = self._tokens[proposal.slot, : self._totals[proposal.slot]]
            end, length = find_match(tokens, *self._lengths)
            if not length:
                continue
            # A match close to the end stands for a repeating pattern.
            following = np.resize(tokens[end : end + proposal.room], proposal.room)
            for depth, token in enumerate(following.tolist()):
                if token >= self._vocabulary:  # The placeholder of an image.
                    break
                budget.add_draft(proposal, token, min(length + depth, _LONGEST))
