"""Drafts with a network that reads the target's hidden states."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.features.speculation.budget import Prices, Proposal
from hw_plugin.features.speculation.network import DraftNetwork, positions_of
from hw_plugin.features.speculation.network_drafter import NetworkDrafter
from hw_plugin.graph.eager import Lowered
from hw_plugin.hooks.worker import Runner


class HeadDrafter(NetworkDrafter):
    """An MTP layer or an EAGLE-3 head, which takes its own output for each further draft."""

    def propose(
        self,
        proposals: Sequence[Proposal],
        prices: Prices,
        batch: InputBatch,
        features: Sequence[Tensor],
    ) -> None:
        self.limit_room(proposals, self.max_length)
        slots, firsts, counts, rows = self.kept(batch)
        if not len(slots):
            return
        hidden = torch.cat(list(features), 1)[rows]
        if self.network.spec.method == "eagle3":
            with Lowered():
                hidden = self.network.model.combine_hidden_states(hidden)
        tokens = self.token_ids[slots.repeat(counts), positions_of(firsts + 1, counts)]
        if len(slots) < len(rows):
            self.network.want_only(counts.cumsum() - 1)
        output = self.network.run(slots, firsts, counts, tokens, hidden)
        if active := prices.worth_extending(proposals, 0):
            last = self.last_rows(active, slots, counts)
            self.draft_on(proposals, prices, active, (output[0][last], output[1][last]))


class ModulesDrafter(NetworkDrafter):
    """Several MTP modules, each of which makes one draft.

    At a position, module n takes the output of the module before it, and the token n + 1 places on.
    Its last few tokens are thus drafts or unknown, so the next step runs those positions again.
    """

    def __init__(self, runner: Runner, network: DraftNetwork) -> None:
        super().__init__(runner, network)
        self._tails: dict[int, Tensor] = {}  # By slot, the target's states at those positions.

    def add_request(self, slot: int) -> None:
        self._tails.pop(slot, None)

    def _known_tokens(self, slot: int, first: int, drafts: Sequence[int]) -> np.ndarray:
        total = int(self.runner.req_states.total_len[slot])
        return np.array([*self.token_ids[slot, first:total][: self.network.max_tokens], *drafts])

    def propose(
        self,
        proposals: Sequence[Proposal],
        prices: Prices,
        batch: InputBatch,
        features: Sequence[Tensor],
    ) -> None:
        depths = len(self.network.modules)
        self.limit_room(proposals, self.max_length)
        for proposal in proposals:
            proposal.room = min(proposal.room, depths)
        slots, firsts, counts, rows = self.kept(batch)
        states, starts = {}, {}
        for slot, first, new in zip(
            slots.tolist(), firsts, features[0][rows].split(counts.tolist()), strict=False
        ):
            tail = self._tails.get(slot, new[:0])
            states[slot], starts[slot] = torch.cat([tail, new]), first - len(tail)
            self._tails[slot] = states[slot][1 - depths :].clone()
        drafts = dict(zip(self.slots_of(proposals).tolist(), proposals, strict=True))
        for depth in range(depths):
            fed: dict[int, np.ndarray] = {}
            for slot, own in states.items():
                more = drafts[slot].tokens if slot in drafts else []
                tokens = self._known_tokens(slot, starts[slot] + 1, more)[depth:][: len(own)]
                fed |= {slot: tokens} if len(tokens) else {}
            if not fed:
                return
            slots, counts = np.array([*fed]), np.array([*map(len, fed.values())])
            hidden = torch.cat([states[slot][: len(tokens)] for slot, tokens in fed.items()])
            inputs = np.array([starts[slot] for slot in fed]), counts, np.hstack([*fed.values()])
            output = self.network.run(slots, *inputs, hidden, module=depth)
            states = dict(zip(fed, output[1].split(counts.tolist()), strict=True))
            if active := prices.worth_extending(proposals, depth):
                last = output[0][self.last_rows(active, slots, counts)]
                self.draw(active, prices, self.logits(active, last, spec_step_idx=depth))


class AssistantDrafter(NetworkDrafter):
    """Gemma 4's assistant, which attends to the target's KV and has none of its own."""

    def advance(
        self, slots: np.ndarray, tokens: np.ndarray, depth: int, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        # Every draft is made at the position of the request's last token, which has no KV yet.
        last_key = self.computed[slots] - np.int64(1)
        return self.network.run(slots, last_key, np.ones_like(slots), tokens, hidden, ahead=1)

    def propose(
        self,
        proposals: Sequence[Proposal],
        prices: Prices,
        batch: InputBatch,
        features: Sequence[Tensor],
    ) -> None:
        self.limit_room(proposals, self.max_length)
        if active := prices.worth_extending(proposals, 0):
            (slots, _, counts, rows), own = self.kept(batch), self.slots_of(active)
            hidden = features[0][rows[self.last_rows(active, slots, counts)]]
            output = self.advance(own, self.token_ids[own, self.computed[own]], 0, hidden)
            self.draft_on(proposals, prices, active, output)


class BlockDrafter(NetworkDrafter):
    """DFlash, which fills in a block of masks after the request's last token, in one pass."""

    drafts_at_once = True

    def _store_context(self, batch: InputBatch, features: Sequence[Tensor]) -> None:
        slots, firsts, counts, rows = self.kept(batch)
        if len(slots):
            model, by_layer = self.network.model, self.network.metadata(slots, firsts, counts)
            places = [
                by_layer[name].slot_mapping for name in model.get_draft_kv_cache_layer_names()
            ]
            states = torch.cat(list(features), 1)[rows]
            with Lowered():
                model.store_context(states, torch.from_numpy(positions_of(firsts, counts)), places)

    def propose(
        self,
        proposals: Sequence[Proposal],
        prices: Prices,
        batch: InputBatch,
        features: Sequence[Tensor],
    ) -> None:
        self._store_context(batch, features)
        spec = self.network.spec.speculator_config
        # In most such networks the last token's own row predicts nothing.
        skipped = spec.num_query_tokens - spec.num_speculative_tokens  # type: ignore[attr-defined]
        self.limit_room(proposals, self.max_length, skipped)
        for proposal in proposals:  # A longer block than it was trained on spoils every draft.
            proposal.room = min(proposal.room, self.network.model.block_size - skipped)
        if not (active := prices.worth_extending(proposals, 0)):
            return
        slots, rooms = self.slots_of(active), np.array([p.room for p in active])
        counts, firsts = rooms + skipped, self.computed[slots].astype(np.int64)
        starts = counts.cumsum() - counts
        tokens = np.full(counts.sum(), self.network.model.model.mask_token_id)
        tokens[starts] = self.token_ids[slots, firsts]
        hidden, _ = self.network.run(slots, firsts, counts, tokens)
        logits = self.logits(
            active, hidden[torch.from_numpy(positions_of(starts + skipped, rooms))]
        )
        for proposal, rows in zip(active, logits.split(rooms.tolist()), strict=True):
            for depth, row in enumerate(rows.split(1)):
                if len(proposal.tokens) == depth:
                    self.draw([proposal], prices, row)
