"""Makes an engine draft all that it can, since on a tiny model few drafts pay."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
from vllm.v1.core.sched.scheduler import Scheduler

from hw_plugin.features.speculation.policy import Drafting
from hw_plugin.features.speculation.worker import Speculation
from tests.engine.parity import on_runner

_FREE_ROWS = SimpleNamespace(
    observe=lambda *_: None,
    seconds=lambda rows: np.ones(rows + 1),
    overhead=lambda: 1,
    doubt=lambda: 0,
)


class AlwaysDrafts(Scheduler):
    def add_request(self, request):
        for policy in self.policies:
            if isinstance(policy, Drafting):
                policy.budget.cost, policy.budget.pass_share = _FREE_ROWS, 0
                policy.budget.observe_drafting = lambda *_: None
                policy._has_network |= not policy._spec  # A test may make the copy after the start.
        super().add_request(request)


ALWAYS = {"scheduler_cls": f"{__name__}.AlwaysDrafts", "disable_log_stats": False}


def switched(speculation):
    """Returns a block in which engines do not speculate by default if `speculation` is None."""
    return mock.patch.dict(os.environ, HW_PLUGIN_SPECULATION="off" if speculation is None else "")


def copy_the_weights(llm):
    """Gives a model of any size its 4-bit copy, at once. Call it before any request."""

    def make(runner):
        hooks = runner.find(Speculation)
        hooks.least_copied_bytes = 0
        hooks.ready()
        while hooks.drafter.copy.advance():
            pass
        return hooks.drafter.copy.is_done

    assert on_runner(llm, make)
