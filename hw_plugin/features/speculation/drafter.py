"""What the worker asks of a network that drafts, and how its drafts are drawn.

A draft is drawn with its request's own seed, position and options. So it is the token that the
target will draw wherever their two distributions are close, at any temperature.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.features.speculation.budget import BANDS, Guess, Prices, Proposal
from hw_plugin.hooks.worker import Runner
from hw_plugin.native import ops


class Drafter(ABC):
    drafts_at_once = False  # Whether one pass makes all of a request's drafts.

    def __init__(self, runner: Runner) -> None:
        assert runner.sampler
        self.runner, self._options = runner, runner.sampler.sampling_states
        self.token_ids = runner.req_states.all_token_ids.numpy()
        self.computed = runner.req_states.num_computed_tokens_np

    def add_request(self, slot: int) -> None:  # noqa: B027
        """Called when the runner puts a new or resumed request in this row of its state."""

    @abstractmethod
    def propose(
        self,
        proposals: Sequence[Proposal],
        prices: Prices,
        batch: InputBatch,
        features: Sequence[Tensor],
    ) -> None:
        """Fills in the proposals, which are for some of the last batch's requests.

        The runner's state already holds the step's tokens. `features` are the target's hidden
        states for the batch: its last layer's, or for EAGLE-3 and DFlash those of several.
        """

    def slots_of(self, proposals: Sequence[Proposal]) -> np.ndarray:
        """Returns the requests' rows in the runner's state."""
        slot_of = self.runner.req_states.req_id_to_index
        return np.array([slot_of[proposal.name] for proposal in proposals], np.int64)

    def limit_room(self, proposals: Sequence[Proposal], longest: int, spare: int = 0) -> None:
        """Keeps drafts and `spare` more tokens within `longest`, and a request's KV blocks."""
        tables, slots = self.runner.block_tables, self.slots_of(proposals)
        held = (tables.num_blocks_np[:, slots] * np.array(tables.block_sizes)[:, None]).min(0)
        rooms = held.clip(max=longest - 1) - self.computed[slots] - spare
        for proposal, room in zip(proposals, rooms.tolist(), strict=True):
            proposal.room = min(proposal.room, room)

    def draw(self, active: Sequence[Proposal], prices: Prices, logits: Tensor) -> None:
        """Samples one more draft for each active proposal, from its row of `logits`."""
        options, slots = self._options, self.slots_of(active)
        positions = torch.from_numpy(self.computed[slots] + [len(p.tokens) for p in active])
        draws = options.temperature, options.seeds, positions, options.top_k, options.top_p
        tokens = ops.sample(logits, torch.from_numpy(slots), *draws).tolist()
        chances = logits.softmax(-1, torch.float32).numpy()
        heats = options.temperature.numpy()[slots]
        for proposal, token, row, heat in zip(active, tokens, chances, heats, strict=True):
            # Logits that are not finite give no token, and that ends this proposal.
            if token >= 0:
                band = min(int(row[token] * BANDS), BANDS - 1) + BANDS * bool(heat)
                proposal.add([Guess(token, band, prices.bands[band])])
