"""Tensor and pipeline parallelism, and two-batch overlap, on one host."""

import csv
import os
from pathlib import Path

import pytest
from vllm.v1.engine.exceptions import EngineDeadError

from hw_plugin.host import Host
from tests.engine import tiny
from tests.engine.parity import (
    LARGE,
    SMOL,
    assert_parity,
    check_texts,
    engine,
    random_prompts,
    scored,
)

GPT2 = "openai-community/gpt2"
OVERLAP = {
    "tensor_parallel_size": 2,
    "enable_dbo": True,
    "dbo_decode_token_threshold": 3,
    "dbo_prefill_token_threshold": 8,
}


def generate(llm, prompts, tokens=6, **options):
    params = (
        [scored(n, **options) for n in tokens]
        if isinstance(tokens, list)
        else scored(tokens, **options)
    )
    outputs = llm.generate(prompts, params, use_tqdm=False)
    assert_parity(llm, outputs)
    return outputs


def on_ranks(llm, function):
    return llm.collective_rpc(lambda worker: function(worker.model_runner))


def test_tensor_parallel_ranks_share_the_cores_and_reduce_inside_the_graph(tmp_path):
    with tiny.start(tiny.save(tmp_path, "llama"), tensor_parallel_size=2) as llm:
        generate(llm, random_prompts([1, 5, 33, 140]), prompt_logprobs=0)
        assert on_ranks(llm, lambda runner: runner.graphs.all()[0].breaks) == [[], []]
        assert on_ranks(llm, lambda runner: runner.graphs.steps["eager"]) == [1, 1]  # The warm-up.
        one, two = map(set, on_ranks(llm, lambda _: [*os.sched_getaffinity(0)]))
        assert one | two == os.sched_getaffinity(0)
        assert not one & two or len(Host().cores()) == 1


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(SMOL, {"pipeline_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param(GPT2, {"tensor_parallel_size": 2}, marks=pytest.mark.full),
        pytest.param(GPT2, OVERLAP | {"enforce_eager": True}, marks=pytest.mark.full),
        pytest.param(LARGE, OVERLAP | {"max_model_len": 512}, marks=pytest.mark.full),
        pytest.param(
            GPT2, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.full
        ),
    ],
    ids=["pp", "tp", "eager-overlap", "1.7B-overlap", "tp-and-pp"],
)
def test_parity_of_real_models(model, options):
    with engine(model, **options) as llm:
        check_texts(llm)
        if "enable_dbo" in options:
            assert any(llm.collective_rpc("split_history")[0])


@pytest.fixture(scope="module")
def overlapped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HW_PLUGIN_PROFILE_DIR", str(folder))
        # Gemma 2 has two KV groups.
        with tiny.start(tiny.save(folder, "gemma2"), **OVERLAP, max_num_batched_tokens=256) as llm:
            yield llm


def profiled(llm, prompts, tokens, together=True):
    """Each step's prefill tokens, decode tokens, and whether it was split."""
    client = llm.llm_engine.engine_core
    llm.reset_prefix_cache()
    client.init_metric(together, len(prompts) if together else 1)
    client.start_scheduler_profile()
    outputs = generate(llm, prompts, tokens)
    profile = client.stop_scheduler_profile()
    with open(profile["csv"]) as file:
        names = "prefill_tokens", "decode_tokens", "split"
        steps = [tuple(int(row[name]) for name in names) for row in csv.DictReader(file)]
    split = sum(step[2] for step in steps)
    assert (profile["split_steps"], profile["whole_steps"]) == (split, len(steps) - split)
    assert (f"{split} steps split" in Path(profile["chart"]).read_text()) == bool(split)
    return steps, outputs


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([20, 30, 25, 28], [(103, 0, 1), (0, 4, 1), (0, 4, 1)]),
        ([1, 150, 2], [(153, 0, 1), (0, 3, 1), (0, 3, 1)]),
        ([99], [(99, 0, 1), (0, 1, 0), (0, 1, 0)]),
        ([3, 4], [(7, 0, 0), (0, 2, 0), (0, 2, 0)]),
    ],
    ids=["even", "very uneven", "one prompt", "below the thresholds"],
)
def test_prefill_and_decode_split(overlapped, lengths, expected):
    assert profiled(overlapped, random_prompts(lengths), 3)[0] == expected


def test_mixed_batches_split(overlapped):
    prompts = random_prompts([5, 90, 17, 130, 60, 1, 33, 77, 120, 64, 9, 100])
    steps, _ = profiled(overlapped, prompts, [2 + 3 * n % 11 for n in range(12)], together=False)
    assert any(all(step) for step in steps)


def test_a_prompt_that_shares_blocks_being_computed_beside_it(overlapped):
    """The short request comes first in the batch, and reads what the long one writes."""
    long, tail = (prompt["prompt_token_ids"] for prompt in random_prompts([80, 50]))
    prompts = [{"prompt_token_ids": tokens} for tokens in (long, long[:64] + tail)]
    steps, outputs = profiled(overlapped, prompts, 2)
    assert [output.num_cached_tokens for output in outputs] == [0, 64]
    assert steps[0] == (130, 0, 1)
    again = generate(overlapped, [*prompts, *random_prompts([7, 40])[1:]])
    assert [output.num_cached_tokens for output in again] == [64, 96, 0]
    assert overlapped.collective_rpc("split_history")[0][-6]


@pytest.mark.full
@pytest.mark.parametrize(("rank", "half"), [(0, 1), (1, 0)])
def test_an_error_in_one_half_of_one_rank_ends_the_step(tmp_path, rank, half, capfd):
    def sabotage(worker):
        from hw_plugin.graph.module_graphs import uses_second_arena

        def fail(*_):
            if (worker.rank, uses_second_arena.get()) == (rank, half):
                raise ArithmeticError("this half is broken")

        last = [m for name, m in worker.get_model().named_modules() if name.endswith("mlp")][-1]
        last.register_forward_hook(fail)

    with tiny.start(tiny.save(tmp_path, "qwen2"), **OVERLAP, enforce_eager=True) as llm:
        generate(llm, random_prompts([20, 30]))
        llm.collective_rpc(sabotage)
        with pytest.raises(EngineDeadError):
            generate(llm, random_prompts([40]))
    said = "".join(capfd.readouterr())
    cause = "Worker failed with error '" if rank == 0 else "failed in a step: ArithmeticError('"
    assert f"{cause}this half is broken" in said
