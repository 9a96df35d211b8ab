"""The pure logic of speculation: matching n-grams, and deciding how much to draft."""

import random

import numpy as np
import pytest

from hw_plugin.features.speculation.budget import Budget, Cost, Proposal
from hw_plugin.features.speculation.ngram import find_match

# Bound by memory up to 4 rows, and by arithmetic from 8.
STEP = Cost([1, 4, 8, 16], [1, 1.2, 1.8, 3.6])


def test_the_longest_and_then_the_latest_match_wins():
    rng = random.Random(0)
    for _ in range(500):
        tokens, shortest = rng.choices(range(3), k=rng.randint(1, 30)), rng.randint(1, 3)
        matches = [
            (length, end)
            for length in range(shortest, 6)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        assert find_match(np.array(tokens), shortest, 5) == max(matches, default=(0, 0))[::-1]


def speedup(requests, acceptance, draft_seconds):
    """Of a simulated engine, whose drafts are each right with that chance."""
    rng, draft = random.Random(0), Cost([1, 16], [draft_seconds, 4 * draft_seconds])
    budget, tokens, seconds = Budget([0.7], requests, STEP, draft), 0, 0
    for _ in range(600):
        proposals, depth = [Proposal(slot, 5) for slot in range(requests)], 0
        while active := budget.worth_extending(proposals, depth):
            for proposal in active:
                budget.add_draft(proposal, 1, 0)
            seconds, depth = seconds + draft(len(active)), depth + 1
        verified = budget.to_verify(proposals)
        seconds += STEP(sum(1 + len(drafts) for drafts in verified))
        for proposal, drafts in zip(proposals, verified, strict=True):
            drawn = [rng.random() < acceptance]
            while drawn[-1] and len(drawn) <= len(drafts):
                drawn.append(rng.random() < acceptance)
            budget.learn(proposal, drawn)
            tokens += len(drawn)
    return tokens / seconds / (requests / STEP(requests))


@pytest.mark.parametrize("requests", [1, 3, 16])
@pytest.mark.parametrize("acceptance", [0, 0.2, 0.5, 0.9])
@pytest.mark.parametrize("draft_seconds", [0, 0.1, 0.6])
def test_drafting_never_costs_much(requests, acceptance, draft_seconds):
    assert speedup(requests, acceptance, draft_seconds) >= 0.97


def test_drafting_goes_deep_where_it_pays():
    # The best fixed count is 5, which gives 4.69 tokens in 2 steps' time.
    assert speedup(1, 0.9, 0.1) >= 2.2
