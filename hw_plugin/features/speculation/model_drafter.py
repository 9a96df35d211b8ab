"""Drafts with a small model, which catches up later on requests that it has skipped."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.worker.cpu.input_batch import InputBatch

from hw_plugin.features.speculation.budget import Prices, Proposal
from hw_plugin.features.speculation.network import DraftNetwork, positions_of
from hw_plugin.features.speculation.network_drafter import NetworkDrafter
from hw_plugin.hooks.worker import Runner


class ModelDrafter(NetworkDrafter):
    def __init__(self, runner: Runner, network: DraftNetwork) -> None:
        super().__init__(runner, network)
        layers = runner.get_kv_cache_layer_configs()
        managers = {layer.manager_cls for name, layer in layers.items() if name in network.layers}
        self._may_lag = managers <= {FullAttentionManager}  # The others free KV blocks early.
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

    def advance(
        self, slots: np.ndarray, tokens: np.ndarray, depth: int, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        positions = self.computed[slots] + np.int64(depth)
        return self.network.run(slots, positions, np.ones_like(slots), tokens)

    def _catch_up(self, slot: int, end: int) -> None:
        while self._fed[slot] < min(end, self.max_length):
            piece = min(end, self.max_length, self._fed[slot] + self.network.max_tokens)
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
        self.limit_room(proposals, self.max_length)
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
            self.draft_on(proposals, prices, active, self._feed(slots, self.computed[slots] + 1))
            self._guessed |= zip(slots.tolist(), (p.tokens[:-1] for p in active), strict=True)
