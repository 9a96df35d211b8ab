"""Drafts with the model itself, on a 4-bit copy of its weights.

The copy reads the model's KV, so it needs no prefill and no cache. It writes its own KV only past
a request's last computed token, where the model overwrites it when it verifies the drafts.
"""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.v1.worker.cpu.kv_connector import NO_OP_KV_CONNECTOR

from hw_plugin.features.speculation.budget import Prices, Proposal
from hw_plugin.features.speculation.drafter import Drafter
from hw_plugin.features.speculation.weight_copy import WeightCopy
from hw_plugin.hooks.worker import Runner, StepReport, step_of
from hw_plugin.parallel.consensus import on_any_rank

# An engine that is never idle makes the copy between steps, a slice at a time. It starts only when
# so many steps could have used the copy, which spares a short job the cost.
_PATIENCE, _SLICE_SECONDS = 256, 0.03


class CopyDrafter(Drafter):
    def __init__(self, runner: Runner, copy: WeightCopy) -> None:
        super().__init__(runner)
        self.copy, self._is_ready, self._missed = copy, False, 0

    def _check_ready(self) -> bool:
        """Returns whether every rank has its copy, and works on it if it is long overdue."""
        if not self._is_ready:
            self._missed += 1
            end = time.monotonic() + _SLICE_SECONDS
            while self._missed > _PATIENCE and time.monotonic() < end and self.copy.advance():
                pass
            self._is_ready = not on_any_rank({"unfinished": not self.copy.is_done})
        return self._is_ready

    def _run(self, active: Sequence[Proposal]) -> Tensor:
        """Runs the runner's own step on each proposal's last token, and returns the logits."""
        runner: Any = self.runner
        slots, last = self.slots_of(active), runner.req_states.last_sampled_tokens.numpy()
        saved = self.computed[slots], last[slots], runner.kv_connector
        for slot, proposal in zip(slots, active, strict=True):
            self.computed[slot] += len(proposal.tokens)
            last[slot] = proposal.tokens[-1] if proposal.tokens else last[slot]
        runner.kv_connector, runner.graphs.swap = NO_OP_KV_CONNECTOR, self.copy.in_graph
        try:
            runner.execute_model(step_of({proposal.name: 1 for proposal in active}))
            hidden = runner.execute_model_state.hidden_states
        finally:
            self.computed[slots], last[slots], runner.kv_connector = saved
            runner.execute_model_state = runner.graphs.swap = None
        with self.copy.in_head():
            return runner.model.compute_logits(hidden[: len(active)])

    def propose(self, proposals: Sequence[Proposal], prices: Prices, *_: object) -> None:
        if not self._check_ready():
            return
        self.runner.report = StepReport()  # This time is no step's.
        self.limit_room(proposals, self.runner.max_model_len)
        for depth in itertools.count():
            if not (active := prices.worth_extending(proposals, depth)):
                return
            self.draw(active, prices, self._run(active))
