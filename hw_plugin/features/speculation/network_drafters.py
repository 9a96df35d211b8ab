"""Drafts from a user's network, one token a pass: a small model, or an MTP or EAGLE-3 head."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.features.speculation.budget import Prices, Proposal
from hw_plugin.features.speculation.drafter import Drafter
from hw_plugin.features.speculation.network import DraftNetwork, positions_of
from hw_plugin.graph.eager import Lowered
from hw_plugin.hooks.worker import Runner


class _NetworkDrafter(Drafter):
    def __init__(self, runner: Runner, network: DraftNetwork) -> None:
        super().__init__(runner)
        self.network, self._max_length = network, network.model_config.max_model_len

    def _draft(
        self,
        proposals: Sequence[Proposal],
        prices: Prices,
        active: Sequence[Proposal],
        hidden: tuple[Tensor, Tensor],
    ) -> None:
        """Drafts while it pays. `hidden` is the output at each active request's last token."""
        for depth in range(1, max(p.room for p in active) + 1):
            self.draw(active, prices, self.network.model.compute_logits(hidden[0]))
            row_of = {p.name: row for row, p in enumerate(active)}
            if not (active := prices.worth_extending(proposals, depth)):
                return
            slots, last = self.slots_of(active), np.array([p.tokens[-1] for p in active])
            # A head's position is that of the hidden state, one before its token's.
            positions = self.computed[slots] + np.int64(depth - self.network.is_head)
            feedback = hidden[1][[row_of[p.name] for p in active]] if self.network.is_head else None
            hidden = self.network.run(slots, positions, np.ones_like(slots), last, feedback)


class ModelDrafter(_NetworkDrafter):
    """Drafts with a small model, which catches up later on requests that it has skipped."""

    def __init__(self, runner: Runner, network: DraftNetwork, keeps_blocks: bool) -> None:
        """`keeps_blocks` says that no layer frees KV blocks early, so the model may lag."""
        super().__init__(runner, network)
        self._may_lag = keeps_blocks
        self._fed = np.zeros(runner.max_num_reqs, np.int64)  # Tokens whose KV it has.
        self._guessed: dict[int, list[int]] = {}  # Drafts that it was fed after those.

    def add_request(self, slot: int) -> None:
        self._fed[slot] = self.computed[slot]  # The prefix cache holds its KV too.
        self._guessed.pop(slot, None)

    def _feed(self, slots: np.ndarray, ends: np.ndarray) -> tuple[Tensor, Tensor]:
        firsts, counts = self._fed[slots], ends - self._fed[slots]
        tokens = self.token_ids[slots.repeat(counts), positions_of(firsts, counts)]
        hidden, _ = self.network.run(slots, firsts, counts, tokens)
        last = hidden[torch.from_numpy(counts.cumsum() - 1)]
        self._fed[slots] = ends
        return last, last

    def _catch_up(self, slot: int, end: int) -> None:
        while self._fed[slot] < min(end, self._max_length):
            piece = min(end, self._max_length, self._fed[slot] + self.network.max_tokens)
            self._feed(np.array([slot]), np.array([piece]))

    def _keep_accepted(self, slot: int) -> None:
        for token in self._guessed.pop(slot, ()):
            fed = self._fed[slot]
            if fed >= self.computed[slot] or self.token_ids[slot, fed] != token:
                return
            self._fed[slot] += 1

    def propose(
        self,
        proposals: Sequence[Proposal],
        prices: Prices,
        batch: InputBatch,
        features: Sequence[Tensor],
    ) -> None:
        self.limit_room(proposals, self._max_length)
        active = prices.worth_extending(proposals, 0)
        slots = self.slots_of(active)
        for slot, is_prompt in zip(
            batch.idx_mapping_np.tolist(), batch.is_prefilling_np, strict=True
        ):
            self._keep_accepted(slot)
            if slot in slots:  # Its last two tokens go in the first pass.
                self._catch_up(slot, self.computed[slot] - 1)
            elif is_prompt or not self._may_lag:  # Other requests may take over a prompt's blocks.
                self._catch_up(slot, self.computed[slot])
        if active:
            self._draft(proposals, prices, active, self._feed(slots, self.computed[slots] + 1))
            self._guessed |= zip(slots.tolist(), (p.tokens[:-1] for p in active), strict=True)


class HeadDrafter(_NetworkDrafter):
    """Drafts with an MTP or EAGLE-3 head, which must be fed every step's hidden states."""

    def propose(
        self,
        proposals: Sequence[Proposal],
        prices: Prices,
        batch: InputBatch,
        features: Sequence[Tensor],
    ) -> None:
        self.limit_room(proposals, self._max_length)
        slots, firsts = batch.idx_mapping_np, batch.num_computed_tokens_np.astype(np.int64)
        # Rejected drafts are left out, and so is a last token that nothing follows.
        longest = min(self._max_length, self.token_ids.shape[1] - 1)
        counts = self.computed[slots].clip(max=longest) - firsts
        rows = torch.from_numpy(positions_of(batch.query_start_loc_np[:-1], counts.clip(0)))
        slots, firsts, counts = (x[counts > 0] for x in (slots, firsts, counts))
        if not len(slots):
            return
        hidden = features[0][rows]
        if len(features) > 1:
            with Lowered():
                joined = torch.cat(list(features), 1)
                hidden = self.network.model.combine_hidden_states(joined[rows])
        tokens = self.token_ids[slots.repeat(counts), positions_of(firsts + 1, counts)]
        output = self.network.run(slots, firsts, counts, tokens, hidden)
        if active := prices.worth_extending(proposals, 0):
            last_row = dict(zip(slots.tolist(), (counts.cumsum() - 1).tolist(), strict=True))
            last = [last_row[slot] for slot in self.slots_of(active).tolist()]
            self._draft(proposals, prices, active, (output[0][last], output[1][last]))
