import inspect
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from vllm.config import ParallelConfig
from vllm.v1.worker.cpu.block_table import CPUBlockTables
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

import hijacks
from hw_plugin.native import library


@pytest.fixture
def native_calls(monkeypatch):
    calls, run = [], library.run
    monkeypatch.setattr(library, "run", lambda *args: calls.append(run(*args)))
    hijacks.install()
    return calls


def make_tables(groups):
    sizes, enabled, reach = (x[:groups] for x in ([4, 8, 2], [True, True, False], [0, 9, 0]))
    return CPUBlockTables(sizes, 5, 64, [32 // n for n in sizes], "cpu", enabled, reach)


def make_batch(rng, computed):
    requests = rng.sample(range(5), rng.randint(1, 5))
    spans = [range(computed[r], computed[r] + rng.randint(1, 8)) for r in requests]
    positions = torch.tensor([*itertools.chain(*spans)])
    return SimpleNamespace(
        idx_mapping=torch.tensor(requests),
        query_start_loc=torch.tensor([0, *itertools.accumulate(map(len, spans))]).int(),
        positions=positions,
        num_reqs=len(requests),
        num_reqs_after_padding=len(requests),
        num_tokens_after_padding=len(positions),
    )


def prepare(tables, computed, batch, hijacked):
    runner = object.__new__(StandaloneCPUModelRunner)
    runner.block_tables, runner.req_states = tables, SimpleNamespace(num_computed_tokens=computed)
    runner.parallel_config = ParallelConfig()
    if hijacked:
        return runner.prepare_attn(batch)
    return inspect.unwrap(vars(StandaloneCPUModelRunner)["prepare_attn"])(runner, batch)


@pytest.mark.parametrize("groups", [1, 3])
def test_one_call_gives_what_vllm_takes_two_a_group_for(native_calls, groups):
    rng, ours, theirs = random.Random(0), make_tables(groups), make_tables(groups)
    for _ in range(20):
        for request in range(5):
            blocks = tuple(rng.sample(range(1, 99), 32 // size) for size in ours.block_sizes)
            ours.append_block_ids(request, blocks, overwrite=True)
            theirs.append_block_ids(request, blocks, overwrite=True)
        computed = torch.tensor([rng.randint(0, 24) for _ in range(5)], dtype=torch.int32)
        batch = make_batch(rng, computed)
        native_calls.clear()
        actual = prepare(ours, computed, batch, hijacked=True)
        assert len(native_calls) == 1
        expected = prepare(theirs, computed, batch, hijacked=False)
        assert len(native_calls) == 1 + 2 * groups
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(ours.input_block_tables, theirs.input_block_tables)


def test_zero_groups_give_empty_results_and_launch_nothing(native_calls):
    tables, computed = make_tables(0), torch.zeros(5, dtype=torch.int32)
    batch = make_batch(random.Random(0), computed)
    tokens = len(batch.positions)
    tables.append_block_ids(0, (), overwrite=True)
    gathered, slots = prepare(tables, computed, batch, hijacked=True)
    assert gathered == tables.gather_block_tables(batch.idx_mapping, 5) == ()
    assert tables.get_dummy_block_tables(3) == ()
    where = batch.idx_mapping, batch.query_start_loc, batch.positions
    assert slots.shape == tables.compute_slot_mappings(*where, tokens).shape == (0, tokens)
    assert tables.get_dummy_slot_mappings(7).shape == (0, 7)
    assert not native_calls
