"""What the drafters share that run a network of their own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.features.speculation.budget import Prices, Proposal
from hw_plugin.features.speculation.drafter import Drafter
from hw_plugin.features.speculation.network import DraftNetwork, positions_of
from hw_plugin.features.speculation.vocabulary import RECENT_TOKENS, LikelyTokens
from hw_plugin.hooks.worker import Runner


class NetworkDrafter(Drafter):
    def __init__(self, runner: Runner, network: DraftNetwork) -> None:
        super().__init__(runner)
        self.network, self.max_length = network, network.model_config.max_model_len
        self.vocabulary = LikelyTokens(network.model, runner.model_config.get_vocab_size())
        self.vocabulary.is_used &= network.is_head

    def logits(self, active: Sequence[Proposal], hidden: Tensor, **options: int) -> Tensor:
        """Returns the network's logits, for the tokens that these requests are likely to need."""
        slots = self.slots_of(active)
        places = (self.computed[slots, None] - np.arange(RECENT_TOKENS)).clip(0)
        with self.vocabulary.after(self.token_ids[slots[:, None], places].ravel()):
            return self.network.model.compute_logits(hidden, **options)

    def kept(self, batch: InputBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray, Tensor]:
        """Returns the slots, first positions, counts and rows of the last step's kept tokens."""
        slots, firsts = batch.idx_mapping_np, batch.num_computed_tokens_np.astype(np.int64)
        # Rejected drafts are left out, and so is a last token that nothing follows.
        longest = min(self.max_length, self.token_ids.shape[1] - 1)
        counts = (self.computed[slots].clip(max=longest) - firsts).clip(0)
        rows = torch.from_numpy(positions_of(batch.query_start_loc_np[:-1], counts))
        return slots[counts > 0], firsts[counts > 0], counts[counts > 0], rows

    def last_rows(
        self, active: Sequence[Proposal], slots: np.ndarray, counts: np.ndarray
    ) -> list[int]:
        """Returns each active request's last row, in a batch with `counts` rows for `slots`."""
        last = dict(zip(slots.tolist(), (counts.cumsum() - 1).tolist(), strict=True))
        return [last[slot] for slot in self.slots_of(active).tolist()]

    def advance(
        self, slots: np.ndarray, tokens: np.ndarray, depth: int, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Feeds each request its latest draft, with the state that the last pass gave for it."""
        # A head's position is that of the hidden state, one before its token's.
        positions = self.computed[slots] + np.int64(depth - 1)
        return self.network.run(slots, positions, np.ones_like(slots), tokens, hidden)

    def draft_on(
        self,
        proposals: Sequence[Proposal],
        prices: Prices,
        active: Sequence[Proposal],
        hidden: tuple[Tensor, Tensor],
    ) -> None:
        """Drafts while it pays. `hidden` is the output at each active request's last token."""
        for depth in range(1, max(p.room for p in active) + 1):
            self.draw(active, prices, self.logits(active, hidden[0]))
            row_of = {p.name: row for row, p in enumerate(active)}
            if not (active := prices.worth_extending(proposals, depth)):
                return
            last, rows = np.array([p.tokens[-1] for p in active]), [row_of[p.name] for p in active]
            hidden = self.advance(self.slots_of(active), last, depth, hidden[1][rows])
