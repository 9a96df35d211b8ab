import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hw_plugin.features.overlap import microbatches
from hw_plugin.layers.attention import HwAttentionMetadata
from hw_plugin.native import ops
from hw_plugin.parallel import interleave

BLOCK = 4


def batch(rng, sharing=False):
    """With `sharing`, a request may begin with blocks that any other is writing."""
    count = rng.randint(1, 5)
    queries = [rng.choice([1, 1, rng.randint(1, 9), rng.randint(1, 60)]) for _ in range(count)]
    earlier = [rng.choice([0, rng.randint(0, 20)]) for _ in queries]
    table = torch.arange(count * 20).view(count, 20)
    if sharing and count > 1:
        reader, writer = rng.sample(range(count), 2)
        blocks = (earlier[writer] + queries[writer]) // BLOCK
        earlier[reader] = min(blocks, 5) * BLOCK
        table[reader, : min(blocks, 5)] = table[writer, : min(blocks, 5)]
    places = [torch.arange(start, start + n) for start, n in zip(earlier, queries, strict=True)]
    slots = [row[p // BLOCK] * BLOCK + p % BLOCK for row, p in zip(table, places, strict=True)]
    starts = torch.tensor([0, *itertools.accumulate(queries)])
    lengths = torch.tensor(earlier) + torch.tensor(queries)
    return HwAttentionMetadata(starts, lengths, table, torch.cat(slots))


def attend(cache, x, metadata):
    ops.write_kv(cache, x, -x, metadata.slot_mapping)
    out = torch.empty_like(x)
    ops.attention(out, x, cache, *metadata.tensors()[:3], scale=1)
    return out


def test_the_cut_is_at_the_nearest_boundary_unless_that_is_lopsided():
    rng = random.Random(0)
    for _ in range(500):
        starts = batch(rng).query_start_loc.numpy()
        total, halves = starts[-1], microbatches.choose(starts, ())
        if total == 1:
            assert halves is None
            continue
        (first, second), cut = halves, halves[0].tokens.stop
        assert (first.tokens.start, second.tokens) == (0, slice(cut, total))
        assert 0 < cut < total
        best = min((abs(2 * start - total) for start in starts[1:-1]), default=total)
        if best <= total / 2:
            assert (cut in starts, abs(2 * cut - total)) == (True, best)
        else:
            assert cut == total // 2


def test_halves_run_in_order_attend_as_the_whole_does():
    rng, kinds = random.Random(1), set()
    torch.manual_seed(1)
    for _ in range(500):
        whole = batch(rng, sharing=True)
        before = [tensor.clone() for tensor in whole.tensors()]
        halves = microbatches.choose(whole.query_start_loc.numpy(), [(whole, BLOCK)])
        kinds.add(halves and halves[0].tokens.start == 0)
        cache, x = torch.randn(100, 1, BLOCK, 16), torch.randn(len(whole.slot_mapping), 1, 8)
        expected = attend(cache.clone(), x, whole)
        for half in halves or ():
            part = microbatches.view(whole, half)
            torch.testing.assert_close(attend(cache, x[half.tokens], part), expected[half.tokens])
            assert np.shares_memory(part.block_table.numpy(), whole.block_table.numpy())
            assert np.shares_memory(part.slot_mapping.numpy(), whole.slot_mapping.numpy())
        assert all(map(torch.equal, whole.tensors(), before))
    assert kinds == {None, True, False}


def player(log, name, count, fails_at=None):
    def play():
        for step in range(count):
            if step == fails_at:
                raise KeyError(name)
            log.append(f"{name}{step}")
            interleave.hand_over()
        return name

    return play


@pytest.mark.parametrize(("counts", "order"), [((2, 2), "a0 b0 a1 b1"), ((1, 3), "a0 b0 b1 b2")])
def test_turns_alternate(counts, order):
    log = []
    both = [player(log, name, count) for name, count in zip("ab", counts, strict=True)]
    assert interleave.alternate(both, ThreadPoolExecutor(1)) == ["a", "b"]
    assert log == order.split()


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("failing", "ab")
def test_an_error_in_either_ends_both(failing, step):
    log, helper = [], ThreadPoolExecutor(1)
    both = [player(log, name, 9, step if name == failing else None) for name in "ab"]
    with pytest.raises(KeyError, match=failing):
        interleave.alternate(both, helper)
    assert len(log) == 2 * step + (failing == "b")
    assert interleave.alternate([int, int], helper) == [0, 0]
