"""The pure logic of speculation: looking drafts up, and deciding how much to draft."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hw_plugin.features.speculation.budget import Budget, Prices, Proposal, Rate
from hw_plugin.features.speculation.cost import StepCost
from hw_plugin.features.speculation.lookup import Answers, Lookup, as_text, find_match
from hw_plugin.features.speculation.vocabulary import likely_ranges
from hw_plugin.hooks.policy import has_own_salt, tag_salt
from hw_plugin.layers.linear import PackedWeight
from hw_plugin.native import ops
from hw_plugin.native.formats import Part


def cheap_rows(rows):
    """Bound by memory up to 4 rows, and by arithmetic from 8."""
    return np.interp(rows, [1, 4, 8, 160], [1, 1.2, 1.8, 36])


def dear_rows(rows):
    return 0.3 + 0.7 * rows


def test_the_longest_and_then_the_latest_match_wins():
    rng = random.Random(0)
    for _ in range(2000):
        tokens = rng.choices([0, 0xD800, 200_000], k=rng.randint(1, 30))
        shortest = rng.randint(1, 3)
        matches = [
            (length, end)
            for length in range(shortest, 6)
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        assert find_match(as_text(tokens), shortest, 5) == max(matches, default=(0, 0))[::-1]


def test_an_answer_is_recalled_only_in_its_own_scope():
    answers, text = Answers(), as_text(random.Random(0).sample(range(260_000), 300))
    answers.learn("mine", text, len(text) - 1)
    for end in range(1, len(text)):
        assert answers.recall("mine", text[:end])[:2] in ((ord(text[end]), n) for n in range(1, 5))
        assert answers.recall("theirs", text[:end]) == (0, 0, 0)


def test_the_commonest_follower_is_recalled():
    answers = Answers()
    for text in ("abcdx", "abcdy", "abcdy", "abcdy", "abcdz"):
        answers.learn(0, text, 1)
    assert answers.recall(0, "abcd")[0] == answers.recall(0, "wxyd")[0] == ord("y")


def test_a_lookup_follows_a_repeating_pattern_and_stops_at_a_placeholder():
    lookup = Lookup(Budget(), vocabulary=100, shortest=1, remembers=False)
    for tokens, drafts in ([1, 2, 1, 2], [1, 2, 1, 2, 1]), ([5, 6, 1 << 30, 7, 5], [6]):
        lookup.extend(proposal := Proposal("", 5), 0, as_text(tokens), True, least=0)
        assert proposal.tokens == drafts


def test_the_cost_of_rows_is_learnt_while_the_machine_drifts():
    rng, cost = random.Random(0), StepCost()
    for step in range(400):
        drafts, stall = rng.choice([0, 1, 3]), 5 if step % 50 == 9 else 1
        cost.observe(1, drafts, dear_rows(1 + drafts) * (1 + step / 200) * rng.gauss(stall, 0.03))
    seconds = cost.seconds(4)
    assert seconds[[2, 4]] * cost.overhead() / seconds[1] == pytest.approx([1.7, 3.1], rel=0.07)


def speedup(requests, acceptance, pass_share, step=cheap_rows):
    """Of a simulated engine, whose network's drafts are each right with that chance."""
    rng, budget, tokens, seconds = random.Random(0), Budget(), 0, 0
    rates = [Rate() for _ in range(requests)]
    for _ in range(1000):
        prices, depth, drafting = budget.prices(requests, 5 * requests), 0, 0
        proposals = [Proposal("", 5, budget.usual_chance(rate)) for rate in rates]
        while active := prices.worth_extending(proposals, depth):
            for proposal in active:
                proposal.add([budget.guess(1, 0, 0.7)])
            drafting, depth = drafting + pass_share * step(len(active)), depth + 1
        budget.observe_drafting(proposals, drafting)
        verified = budget.to_verify(proposals, prices, requests)
        count = sum(map(len, verified))
        budget.cost.observe(requests, count, step(requests + count) * rng.gauss(1, 0.03))
        seconds += drafting + step(requests + count)
        for proposal, drafts, rate in zip(proposals, verified, rates, strict=True):
            drawn = [rng.random() < acceptance]
            while drawn[-1] and len(drawn) <= len(drafts):
                drawn.append(rng.random() < acceptance)
            budget.learn(proposal, drawn, rate)
            tokens += len(drawn)
    return tokens / seconds / (requests / step(requests))


@pytest.mark.parametrize("step", [cheap_rows, dear_rows])
@pytest.mark.parametrize("requests", [1, 3, 16])
@pytest.mark.parametrize("acceptance", [0, 0.2, 0.5, 0.9])
@pytest.mark.parametrize("pass_share", [0, 0.1, 0.6])
def test_drafting_never_costs_much(requests, acceptance, pass_share, step):
    assert speedup(requests, acceptance, pass_share, step) >= 0.97


def test_drafting_goes_deep_where_it_pays():
    # The best fixed count is 5, which gives 4.69 tokens in 2 steps' time.
    assert speedup(1, 0.9, 0.1) >= 2.2


def test_a_costly_network_that_is_nearly_always_right_gets_tried():
    # The best fixed count is 3, which gives 3.71 tokens in 3.15 steps' time.
    assert speedup(1, 0.95, 0.65) >= 1.1


@pytest.mark.parametrize("salt", [None, "", "tenant"])
def test_an_adapters_tag_is_no_salt_of_the_clients(salt):
    request = SimpleNamespace(cache_salt=salt)
    tag_salt(request, "digest")
    assert "digest" in request.cache_salt and has_own_salt(request) == bool(salt)


def test_a_pass_that_makes_every_draft_is_paid_for_once():
    prices = Prices([0.1 * n for n in range(8)], [0, 1.0])
    assert not prices.worth_extending([Proposal("", 7, 0.8)], 0)
    assert replace(prices, at_once=True).worth_extending([Proposal("", 7, 0.8)], 0)


def test_the_likely_tokens_include_the_first_and_the_recent_ones_and_not_all():
    rng = np.random.default_rng(0)
    for size in rng.integers(1000, 300_000, 50).tolist():
        recent, is_read = rng.integers(size, size=8), np.zeros(size, int)
        for first, end in likely_ranges(np.append(recent, size + 5), size):
            is_read[first:end] += 1
        assert is_read.max() == 1 and is_read[recent].all() and is_read[: size // 8].all()
        assert is_read.mean() < 0.5


def test_some_outputs_of_a_weight_in_parts():
    torch.manual_seed(0)
    rng, weight, x = random.Random(0), torch.randn(90, 40), torch.randn(3, 40)
    parts = [Part(ops.pack(rows), len(rows)) for rows in weight.split([37, 20, 33])]
    packed, whole = PackedWeight(torch.nn.Parameter(weight), parts), ops.linear_in_parts(x, parts)
    for _ in range(100):
        first, end = sorted(rng.sample(range(91), 2))
        assert torch.equal(packed.some_outputs(x, first, end, x.dtype), whole[:, first:end])
