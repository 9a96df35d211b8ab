"""Makes an engine draft all that it can, since on a tiny model few drafts pay."""

import os
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm.v1.core.sched.scheduler import Scheduler

from hw_plugin.features.speculation.policy import Drafting
from hw_plugin.features.speculation.worker import Speculation
from tests.engine import heads
from tests.engine.http import post
from tests.engine.parity import on_runner, scored
from tests.engine.test_families import counter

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


def drafts_of(llm, prompts, tokens, **options):
    """Returns each set of the network's drafts, after the text before it and before the rest."""

    def record(runner):
        hooks, runner.drafted = runner.find(Speculation), []
        draft, requests = type(hooks).draft, runner.req_states

        def recording(proposals, prices):
            for made in draft(hooks, proposals, prices):
                place = int(requests.total_len[requests.req_id_to_index[made.name]])
                runner.drafted.append((made.name.split("-")[0], place, [*made.tokens]))
                made.cut(place % 2)  # Steps with a draft and without take turns.
            return proposals

        hooks.draft = recording

    on_runner(llm, record)
    asked = [{"prompt_token_ids": own, "cache_salt": str(n)} for n, own in enumerate(prompts)]
    outputs = llm.generate(asked, scored(tokens, **options), use_tqdm=False)
    texts = {o.request_id: [*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs}
    drafted = on_runner(llm, lambda runner: runner.drafted)
    return [(texts[name][:at], drafts, texts[name][at:]) for name, at, drafts in drafted if drafts]


def share_right(llm, depth=2):
    """Returns how often a trained network's first `depth` drafts were all what the model drew."""
    torch.manual_seed(1)
    found = drafts_of(llm, heads.sentences(24, 2).tolist(), 7)
    right = [drafts[:depth] == rest[:depth] for _, drafts, rest in found if len(drafts) >= depth]
    assert len(right) > 30
    print(f"{sum(right)} of {len(right)} are right to a depth of {depth}")
    return sum(right) / len(right)


def accepted_by_both(llm, peer):
    """Returns the drafts that we and llama-server accept, on text longer than was trained on."""
    torch.manual_seed(2)
    ours = theirs = 0
    for prompt in heads.sentences(6, 12).tolist():
        before = counter(llm, "vllm:spec_decode_num_accepted_tokens")
        (output,) = llm.generate({"prompt_token_ids": prompt}, scored(30), use_tqdm=False)
        greedy = {"n_predict": 30, "temperature": 0, "cache_prompt": False, "return_tokens": True}
        reply = post(peer.url, "/completion", prompt=prompt, **greedy).json()
        if reply["tokens"] == [*output.outputs[0].token_ids]:
            ours += counter(llm, "vllm:spec_decode_num_accepted_tokens") - before
            theirs += reply["timings"]["draft_n_accepted"]
    print(f"{ours} drafts were accepted, and {theirs} by llama-server")
    assert theirs > 30
    return ours, theirs
