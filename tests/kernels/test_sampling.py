import pytest
import torch

from hw_plugin.native import ops
from hw_plugin.native.library import KernelError, call
from tests.kernels.values import strided


def sample(logits, temperature=1.0, top_k=0, top_p=1.0, seed=1, positions=None, **options):
    """Every row belongs to request 1 of 2."""
    positions = torch.arange(len(logits)) if positions is None else positions
    temperature, seeds, top_k, top_p = (
        torch.tensor([type(value)(0), value]) for value in (temperature, seed, top_k, top_p)
    )
    requests = torch.ones(len(logits), dtype=torch.int64)
    return ops.sample(logits, requests, temperature, seeds, positions, top_k, top_p, **options)


def kept(logits, top_k, top_p):
    """By sorting."""
    values = logits.double().sort(descending=True).values
    if 0 < top_k < len(values):
        values = values[values >= values[top_k - 1]]
    if top_p < 1:
        weights = values.softmax(0)
        values = values[weights.cumsum(0) - weights < top_p]
    return logits >= values[-1]


def test_greedy_takes_the_first_of_the_highest(rng, dtype):
    for size in (1, 63, 64, 65, 5000):
        logits = strided(rng, 4, size, dtype=dtype).round_()
        assert torch.equal(sample(logits, temperature=0.0), logits.argmax(1))


def test_top_k_and_top_p_keep_what_sorting_would(rng):
    for _ in range(60):
        size = rng.choice([1, 2, 50, 1000, 9001])
        logits = torch.randn(size) * rng.choice([0, 0.01, 1, 8])
        logits = rng.choice([logits, logits.round()])
        logits[torch.randperm(size)[: rng.choice([0, size // 2])]] = -torch.inf
        top_k, top_p = rng.choice([0, 1, 7, 300, size]), rng.choice([1.0, 0.95, 0.5, 1e-6])
        masked = logits[None].clone()
        (token,) = sample(masked, top_k=top_k, top_p=top_p, mask=True)
        finite, slack = logits.isfinite(), 1 + 1e-5 * (top_p < 1)
        assert (masked[0].isfinite() >= (kept(logits, top_k, top_p / slack) & finite)).all()
        assert (masked[0].isfinite() <= (kept(logits, top_k, top_p * slack) & finite)).all()
        assert masked[0, token] == logits[token] > -torch.inf


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (20, 1.0), (0, 0.8), (30, 0.9)])
def test_draws_follow_the_distribution(rng, top_k, top_p):
    logits, draws = torch.randn(130), 8000
    tokens = sample(logits.expand(draws, -1), 0.8, top_k, top_p)
    keep = kept(logits / 0.8, top_k, top_p)
    expected = (logits / 0.8)[keep].softmax(0) * draws
    counts = tokens.bincount(minlength=130)
    assert not counts[~keep].any()
    chi_squared, freedom = ((counts[keep] - expected) ** 2 / expected).sum(), len(expected) - 1
    assert chi_squared < freedom + 5 * (2 * freedom) ** 0.5


def test_a_draw_depends_only_on_seed_position_and_logits(rng):
    logits, order = torch.randn(40, 300), torch.randperm(40)
    tokens = sample(logits, 0.5, seed=7)
    assert torch.equal(sample(logits[order], 0.5, seed=7, positions=order), tokens[order])
    assert torch.equal(sample(logits / 0.5, 0.5, seed=7, divide=False), tokens)
    assert not torch.equal(sample(logits, 0.5, seed=8), tokens)


def test_close_distributions_mostly_draw_the_same_token(rng):
    """So a draft is often right. A walk along the cumulative weights would almost never agree."""
    logits = torch.randn(400, 3000)
    same = sample(logits) == sample(logits + 0.1 * torch.randn_like(logits))
    assert same.float().mean() > 0.8


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_broken_logits_give_no_token(temperature):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan] * 3, [-inf] * 3, [0, inf, 0], [nan, -99, 2], [-inf, 1, -inf]])
    expected = [ops.NOT_FINITE, ops.ALL_BANNED, ops.NOT_FINITE, ops.NOT_FINITE, 1]
    assert sample(logits, temperature, 2, 0.5).tolist() == expected


def test_grammar_bitmask(rng):
    for size in (1, 32, 77):
        logits = strided(rng, 4, size, dtype=torch.float32)
        bitmask = torch.randint(-(2**31), 2**31, (3, -(-size // 32)), dtype=torch.int32)
        bitmask[1], bitmask[2, 0] = -1, 0
        rows, ids, expected = torch.tensor([3, 0, 1]), torch.arange(size), logits.clone()
        expected[rows] = logits[rows].where(bitmask[:, ids // 32] >> ids % 32 & 1 == 1, -torch.inf)
        call("mask_logits", logits, rows, bitmask)
        assert torch.equal(logits, expected)


def test_allowed_tokens_bias_and_minimum_length(rng):
    for _ in range(40):
        logits = torch.randn(3, 6)
        requests, positions, min_lengths = torch.randperm(3), *torch.randint(4, (2, 3))
        counts, may_stop = torch.randint(4, (3, 3)), torch.randint(2, (3,))
        allowed, biased, stops = torch.rand(3, 3, 6).argsort()[..., :3]
        biases, expected = torch.randn(3, 3), logits.clone()
        for row, position, r in zip(expected, positions, requests, strict=True):
            if counts[0, r]:
                row[~torch.isin(torch.arange(6), allowed[r, : counts[0, r]])] = -torch.inf
            row[biased[r, : counts[1, r]]] += biases[r, : counts[1, r]]
            barred = row.index_fill(0, stops[r, : counts[2, r]], -torch.inf)
            if position + 1 < min_lengths[r] and (barred.isfinite().any() or not may_stop[r]):
                row[:] = barred
        lists = counts[0], allowed, counts[1], biased, biases, min_lengths, counts[2]
        call("bias_logits", logits, requests, positions, *lists, may_stop, stops, True)
        assert torch.equal(logits, expected)


def test_bad_calls_raise():
    logits, two = torch.ones(2, 5), torch.tensor([0, 2])
    with pytest.raises(KernelError, match="request 2 is outside"):
        ops.sample(logits, two, torch.ones(2), two, two)
    with pytest.raises(KernelError, match="temperature has shape"):
        ops.sample(logits, two, torch.ones(1), two, two)
    with pytest.raises(KernelError, match="row 2 is outside"):
        call("mask_logits", logits, two, torch.ones(2, 1, dtype=torch.int32))
