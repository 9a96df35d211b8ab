"""The runner's operators, called as vLLM calls them."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from hw_plugin.native import runner_ops
from hw_plugin.native.library import KernelError

runner_ops.register()
C = torch.ops._C
SLOTS, LENGTH = 6, 24


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def batches(rng):
    """Some requests are in their prompt and the others decode, in any order."""
    for _ in range(15):
        requests = rng.sample(range(SLOTS), rng.randint(1, SLOTS))
        prompts = [rng.randint(1, 16) for _ in range(SLOTS)]
        done = [rng.choice([rng.randrange(n), rng.randint(n, LENGTH - 2)]) for n in prompts]
        counts = [rng.randint(1, max(1, prompts[r] - done[r])) for r in requests]
        yield SimpleNamespace(
            requests=torch.tensor(requests),
            starts=ints([0, *itertools.accumulate(counts)]),
            prompts=ints(prompts),
            done=ints(done),
            tokens=torch.randint(1, 99, (SLOTS, LENGTH), dtype=torch.int32),
            lengths=[done[r] + n for r, n in zip(requests, counts, strict=True)],
            each=[
                (r, done[r] + i) for r, n in zip(requests, counts, strict=True) for i in range(n)
            ],
        )


def test_input_ids_positions_and_lengths(rng):
    for b in batches(rng):
        count, size = len(b.each), len(b.requests)
        ids, positions = ints([0] * count), torch.zeros(count, dtype=torch.int64)
        following, lengths = ints([[-1] * SLOTS]), ints([-1] * SLOTS)
        last = torch.randint(100, 200, (SLOTS, 1))
        C.prepare_prefill_inputs_cpu(
            ids, following, b.requests, b.starts, b.tokens, b.prompts, b.done
        )
        C.prepare_pos_seq_lens_cpu(b.requests, b.starts, b.done, positions, lengths)
        state = last, b.starts, lengths, b.prompts, last[:, :0], torch.arange(size + 1)
        wanted = C.combine_sampled_and_draft_tokens_cpu(ids, b.requests, *state, size, 1)
        assert ids.tolist() == [b.tokens[r, p] if p < b.prompts[r] else last[r] for r, p in b.each]
        assert positions.tolist() == [p for _, p in b.each]
        assert lengths.tolist() == b.lengths + [0] * (SLOTS - size)
        assert wanted.tolist() == (b.starts[1:] - 1).tolist()
        for r, end in zip(b.requests, b.lengths, strict=True):
            if end <= b.prompts[r]:
                assert following[0, r] == (b.tokens[r, end] if end < b.prompts[r] else 0)
        after = C.get_prompt_logprobs_token_ids_cpu(count, b.starts, b.requests, b.done, b.tokens)
        assert after.tolist() == [b.tokens[r, p + 1] for r, p in b.each]


def test_block_tables_and_slots(rng):
    for b in batches(rng):
        table = torch.randint(1, 50, (SLOTS, LENGTH // 4), dtype=torch.int32)
        used, out = ints([rng.randint(0, 6) for _ in range(SLOTS)]), torch.full_like(table, -7)
        C.gather_block_table_cpu(table, out, b.requests, used, SLOTS)
        expected = table.where(torch.arange(6) < used[:, None], 0)[b.requests]
        assert torch.equal(out[: len(expected)], expected)
        assert not out[len(expected) :].any()
        positions = torch.tensor([p for _, p in b.each])
        for enabled in (True, False):
            slots = torch.zeros(len(positions) + 2, dtype=torch.int64)
            C.compute_slot_mapping_cpu(
                table, slots, b.requests, b.starts, positions, 4, enabled, -1
            )
            mapped = [table[r, p // 4] * 4 + p % 4 if enabled else -1 for r, p in b.each]
            assert slots.tolist() == [*mapped, -1, -1]


def test_multimodal_positions(rng):
    for b in batches(rng):
        known, deltas = torch.randint(99, (SLOTS, 3, LENGTH)), torch.randint(-5, 5, (SLOTS,))
        out = torch.zeros(3, len(b.each), dtype=torch.int64)
        C.prepare_mrope_positions_cpu(
            out, known.flatten(0, 1), deltas, b.requests, b.starts, b.prompts, b.done
        )
        assert out.T.tolist() == [
            known[r, :, p].tolist() if p < b.prompts[r] else [p + deltas[r]] * 3 for r, p in b.each
        ]


def test_recording_sampled_tokens(rng):
    for b in batches(rng):
        size = len(b.requests)
        sampled, kept = torch.randint(9, (size, 1)), torch.randint(2, (size,))
        last, counts = torch.zeros(SLOTS, 1, dtype=torch.int64), ints([[0] * 9] * SLOTS)
        totals = torch.randint(LENGTH - 2, LENGTH + 1, (SLOTS,))
        state = b.done, last, counts, b.tokens, totals
        done, newest, tally, tokens, total = expected = [x.clone() for x in state]
        for r, end, token, keep in zip(b.requests, b.lengths, sampled, kept, strict=True):
            done[r] = end
            if keep:
                newest[r] = tokens[r, total[r] : total[r] + 1] = token
                tally[r, token] += 1
                total[r] += 1
        C.post_update_cpu(b.requests, *state[:3], sampled, kept, kept * 0, b.starts, *state[3:])
        assert all(map(torch.equal, state, expected))


def test_bad_indices_raise():
    one, starts, out = torch.tensor([0]), ints([0, 3]), torch.zeros(2, dtype=torch.int64)
    with pytest.raises(KernelError, match=r"positions has no element \[2"):
        C.prepare_pos_seq_lens_cpu(one, starts, ints([0]), out, ints([0]))
    with pytest.raises(KernelError, match=r"computed has no element \[5"):
        C.prepare_pos_seq_lens_cpu(one + 5, starts, ints([0]), out, ints([0]))
    with pytest.raises(KernelError, match="position 8 is outside"):
        C.compute_slot_mapping_cpu(ints([[1, 2]]), out, one, starts, out + 8, 4, True, -1)
    with pytest.raises(KernelError, match=r"table has no element \[0, 2"):
        C.gather_block_table_cpu(ints([[1, 2]]), ints([[0, 0, 0]]), one, ints([3]), 1)
