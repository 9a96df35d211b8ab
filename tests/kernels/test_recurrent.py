"""Convolutions and scans: right, and the same to the bit however a request is cut into steps."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from hw_plugin.native import recurrent
from hw_plugin.native.described import Rule
from hw_plugin.native.library import KernelError
from hw_plugin.native.recurrent import Sequences
from tests.kernels.values import assert_close, strided

LENGTHS, BLOCKS = (1, 37, 18), (3, 0, 2)


def in_steps(rng, run, whole):
    """`run(rows, sequences)` gives the outputs of those tokens. Requests join and leave."""
    firsts, done, outputs = [0, *itertools.accumulate(LENGTHS)], [0] * len(LENGTHS), {}
    while waiting := [r for r, length in enumerate(LENGTHS) if done[r] < length]:
        chosen = waiting if whole else rng.sample(waiting, rng.randint(1, len(waiting)))
        rows, starts = [], [0]
        for r in chosen:
            count = min(LENGTHS[r] - done[r], 99 if whole else rng.choice([0, 1, 1, 2, 17]))
            rows += range(firsts[r] + done[r], firsts[r] + done[r] + count)
            done[r] += count
            starts.append(len(rows))
        batch = starts, [done[r] for r in chosen], [[BLOCKS[r]] for r in chosen]
        found = run(torch.tensor(rows, dtype=torch.int64), Sequences(*map(torch.tensor, batch)))
        outputs |= zip(rows, found, strict=True)
    return torch.stack([outputs[row] for row in sorted(outputs)])


def check(rng, set_threads, run, state, expected, noise):
    results = []
    for whole, threads in ((True, 1), (False, 5)):
        set_threads(threads)
        state.fill_(torch.nan)  # What an earlier request, or another kind of layer, left there.
        results.append(in_steps(rng, run, whole))
        assert state[1].isnan().all()
    assert_close(results[0], expected, noise)
    assert torch.equal(*results)
    # With spare blocks, a request can go on from any token of a short step, as after drafts.
    first, kept = LENGTHS[0], rng.randint(1, 3)
    run(
        torch.arange(first, first + 4), Sequences(*map(torch.tensor, ([0, 4], [4], [[0, 1, 2, 3]])))
    )
    rest = Sequences(*map(torch.tensor, ([0, 5], [kept + 5], [[kept]])))
    rows = torch.arange(first + kept, first + kept + 5)
    assert torch.equal(run(rows, rest), results[0][rows])


@pytest.mark.parametrize(("taps", "channels"), [(1, 5), (3, 40), (4, 530)])
def test_convolution(rng, dtype, set_threads, taps, channels):
    x, weight = strided(rng, sum(LENGTHS), channels, dtype=dtype), torch.randn(taps, channels)
    silu, bias = taps != 3, strided(rng, channels, dtype=dtype) if taps != 3 else None
    # vLLM stores the channels first where a connector needs that.
    state = (
        torch.empty(4, channels, taps - 1).mT if taps == 3 else x.new_empty(4, taps - 1, channels)
    )
    padded = (F.pad(part.double().T, (taps - 1, 0)) for part in x.split(LENGTHS))
    expected = torch.cat(
        [F.conv1d(p, weight.double().T[:, None], groups=channels).T for p in padded]
    )
    expected = F.silu(expected + bias) if silu else expected

    def run(rows, sequences):
        return recurrent.convolve(x[rows], weight, bias, state, sequences, silu)

    check(rng, set_threads, run, state, expected, 1e-5)


def reference(rule, query, key, value, time, time_bias, rate, extra):
    heads = value.shape[1]
    q, k = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in (query, key))
    v, step = value.double(), F.softplus(time.double() + time_bias)
    if rule == Rule.DELTA:
        q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
        q = q / q.shape[-1] ** 0.5
    outputs = []
    for tokens in torch.arange(len(v)).split(LENGTHS):
        state = v.new_zeros(heads, k.shape[-1], v.shape[-1])
        for t in tokens:
            if rule == Rule.MAMBA1:
                state, added = state * (step[t] * rate).exp(), step[t] * v[t]
            else:
                state, added = (
                    state * (step[t] * rate).exp()[:, None, None],
                    step[t, :, None] * v[t],
                )
            if rule == Rule.DELTA:
                beta = extra[t].double().sigmoid()[:, None]
                added = beta * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
            state = state + k[t, :, :, None] * added[:, None]
            skip = 0 if rule == Rule.DELTA else v[t] * extra.view(heads, -1)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) + skip)
    return torch.stack(outputs)


@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
@pytest.mark.parametrize(("size", "width"), [(1, 3), (19, 70)])
def test_scans(rng, dtype, set_threads, rule, size, width):
    tokens, (heads, groups) = sum(LENGTHS), (1, 1) if rule == Rule.MAMBA1 else (4, 2)
    steps = width if rule == Rule.MAMBA1 else heads
    query, key = (strided(rng, tokens, groups, size, dtype=dtype) for _ in range(2))
    value, time = (
        strided(rng, tokens, heads, width, dtype=dtype),
        strided(rng, tokens, steps, dtype=dtype),
    )
    fixed = {
        "time_bias": torch.randn(steps) - 1,
        "rate": -torch.rand((size, steps) if rule == Rule.MAMBA1 else steps),
    }
    extra = strided(rng, tokens, heads, dtype=dtype) if rule == Rule.DELTA else torch.randn(steps)
    state = torch.empty(4, heads, width, size)

    def run(rows, sequences):
        given = {"time": time[rows], "extra": extra[rows] if rule == Rule.DELTA else extra}
        inputs = query[rows], key[rows], value[rows]
        return recurrent.scan(rule, *inputs, **given, **fixed, state=state, sequences=sequences)

    expected = reference(rule, query, key, value, time, **fixed, extra=extra)
    check(rng, set_threads, run, state, expected, 3e-5)


def test_a_state_that_is_not_there():
    sequences = Sequences(torch.tensor([0, 2]), torch.tensor([2]), torch.tensor([[4]]))
    with pytest.raises(KernelError, match="block 4 is outside"):
        recurrent.convolve(
            torch.ones(2, 3), torch.ones(2, 3), None, torch.ones(4, 1, 3), sequences, False
        )
