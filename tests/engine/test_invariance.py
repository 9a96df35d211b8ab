"""An answer has the same bits whatever its neighbours, chunks, cache hits and threads."""

import os
import random

import pytest

from hw_plugin.host import Host
from hw_plugin.native import library, pages, threads
from tests.engine import tiny
from tests.engine.parity import SMOL, TEXTS, bits, engine, scored

LENGTH = 400


def random_request(rng, shared):
    start = shared[: rng.choice([0, 70, 200])]
    tokens = start + rng.choices(range(3, 250), k=rng.choice([1, 5, 40, 130]))
    options = rng.choice(
        [
            {},
            {"prompt_logprobs": rng.choice([0, 2])},
            {"top_k": 20, "top_p": 0.9},
            {"min_p": 0.05, "repetition_penalty": 1.3, "frequency_penalty": 0.4},
        ]
    )
    sampling = {"temperature": rng.choice([0, 0.7, 1]), "seed": rng.getrandbits(32)}
    params = scored(rng.randint(1, 40), logprobs=rng.choice([0, 1, 5]), **sampling, **options)
    return {"prompt_token_ids": tokens}, params


def run(llm, requests):
    outputs = llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)
    return [bits(output) for output in outputs]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": "bfloat16"}),
        ("qwen3_moe", {"dtype": "float16", "quantization": "hw_int4"}),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in (
                ("llama", {"quantization": "hw_int8"}),
                ("gemma2", {}),
                ("bloom", {"enforce_eager": True}),
                ("qwen3", {"tensor_parallel_size": 2}),
            )
        ),
    ],
    ids=str,
)
def test_batches_chunks_caches_preemption_and_threads(tmp_path, monkeypatch, family, options):
    rng = random.Random(family)
    shared = rng.choices(range(3, 250), k=200)
    requests = [random_request(rng, shared) for _ in range(16)]
    folder = tiny.save(tmp_path, family, max_position_embeddings=LENGTH)
    options = options | {"max_model_len": LENGTH, "disable_log_stats": False}
    alone = {"max_num_batched_tokens": LENGTH, "enable_prefix_caching": False}
    with tiny.start(folder, **options, **alone) as llm:
        expected = [run(llm, [request])[0] for request in requests]
    # It used to be refused. It asks for what is now the default, and changes nothing.
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    crowded = {"max_num_batched_tokens": 57, "num_gpu_blocks_override": 52, "block_size": 8}
    if family == "gemma2":  # Each of its two KV groups takes blocks.
        crowded["num_gpu_blocks_override"] = 70
    with tiny.start(folder, **options | crowded) as llm:
        for count in (1, 2, 3, 64, 192):
            llm.collective_rpc(lambda _, count=count: library.configure(threads=count))
            chosen = rng.sample(range(len(requests)), rng.randint(8, len(requests)))
            assert run(llm, [requests[n] for n in chosen]) == [expected[n] for n in chosen]
        metrics = {metric.name: metric for metric in llm.get_metrics()}
        assert metrics["vllm:num_preemptions"].value > 0
        assert metrics["vllm:prefix_cache_hits"].value > 0


@pytest.mark.full
def test_a_seeded_answer_of_a_real_model_beside_neighbours():
    params = scored(30, temperature=1, seed=7)
    with engine(SMOL, max_model_len=1024, enable_prefix_caching=False) as llm:
        (alone,) = run(llm, [(TEXTS[3] * 3, params)])
        crowd = run(llm, [(text, params) for text in (TEXTS[3] * 3, TEXTS[3] * 12, *TEXTS)])
    assert crowd[0] == alone


def test_one_rank_on_two_memory_nodes_spreads_its_memory_and_answers_alike(tmp_path, monkeypatch):
    cpus, rng = sorted(os.sched_getaffinity(0))[:2], random.Random(0)
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    requests = [random_request(rng, [*range(3, 203)]) for _ in range(6)]
    folder, spread = tiny.save(tmp_path, "qwen3_moe", max_position_embeddings=LENGTH), pages.spread

    def noting(tensor, repeats=1):
        pages.seen.append((tensor.dim(), repeats))
        return spread(tensor, repeats)

    # The engine is forked from this process, and finds each of the two CPUs on a node of its own.
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", ",".join(map(str, cpus)))
    monkeypatch.setattr(Host, "node_of", lambda _, cpu: cpu)
    monkeypatch.setattr(pages, "seen", [], raising=False)
    monkeypatch.setattr(pages, "spread", noting)
    with tiny.start(folder, max_model_len=LENGTH) as llm:
        ((nodes, seen),) = llm.collective_rpc(lambda _: (threads.node_count(), pages.seen))
        assert nodes == 2
        # Matrices, stacks of experts, and the KV cache's blocks.
        assert {(dims, repeats > 1) for dims, repeats in seen} == {(3, False), (4, True), (1, True)}
        spread_out = run(llm, requests)
        llm.collective_rpc(lambda _: library.configure(threads=1))
        assert run(llm, requests) == spread_out
