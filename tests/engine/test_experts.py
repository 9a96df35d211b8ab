import asyncio
from contextlib import ExitStack

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.network_utils import get_open_port
from vllm.v1.engine.async_llm import AsyncLLM

from hw_plugin.native import compression
from tests.engine import tiny
from tests.engine.http import RANK, eventually, post
from tests.engine.parity import (
    assert_parity,
    check_texts,
    engine,
    graph_breaks,
    random_prompts,
    reference_logprobs,
    scored,
)
from tests.engine.servers import launch

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SPLIT = {"enable_expert_parallel": True}
full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_moe", {}),
        pytest.param("granitemoe", {"tensor_parallel_size": 2}, marks=full),
        pytest.param("mixtral", {"pipeline_parallel_size": 2}, marks=full),
        pytest.param("qwen3_moe", {"tensor_parallel_size": 2} | SPLIT, marks=full),
    ],
)
def test_tiny_mixtures(tmp_path, family, options):
    with tiny.start(tiny.save(tmp_path, family), **options) as llm:
        outputs = llm.generate(random_prompts([1, 9, 100]), scored(8, prompt_logprobs=0))
        assert_parity(llm, outputs)
        assert graph_breaks(llm) == []


@full
def test_granite():
    with engine(GRANITE, max_model_len=1024) as llm:
        check_texts(llm)
        # "A400M": about 400 million of its weights work on each token.
        decode = llm.llm_engine.engine_core.get_hfu_info(1, 1, 2)["decode"]
        assert decode["flops"] == pytest.approx(2 * 429e6, rel=0.01)
        each = 1.5 if compression.is_wanted() else 2
        assert decode["bytes"] == pytest.approx(each * 429e6, rel=0.01)


def capture_with_one_rank_failing(worker):
    runner = worker.model_runner
    if runner.dp_rank:
        runner.model.model.norm.register_forward_hook(lambda _, args, x: args[0].tolist() and None)
    runner.capture_model()
    assert bool(runner.graphs.all()) == (runner.dp_rank == 0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granitemoe", SPLIT),
        pytest.param("qwen2_moe", {}, marks=full),
        pytest.param("mixtral", {"tensor_parallel_size": 2}, marks=full),
    ],
)
def test_ranks_in_lockstep(tmp_path, family, options):
    async def check():
        model = str(tiny.save(tmp_path, family))
        llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(model, data_parallel_size=2, **tiny.OPTIONS | options)
        )

        async def on_rank(rank, prompt):
            params, name = scored(8, prompt_logprobs=0), f"{rank}-{id(prompt)}"
            params.output_kind = type(params.output_kind).FINAL_ONLY
            return [
                out async for out in llm.generate(prompt, params, name, data_parallel_rank=rank)
            ][-1]

        try:
            short, middle, long = random_prompts([1, 9, 100])
            await llm.collective_rpc(capture_with_one_rank_failing)
            # One rank alone, while the other has only its experts to offer. Then uneven batches.
            outputs = [await on_rank(1, middle)]
            idle, used = await llm.engine_core.get_latency()
            assert len(idle["tokens"]) == 0 < len(used["tokens"])
            with pytest.raises(Exception, match="lockstep cannot recapture"):
                await llm.engine_core.recapture_model()
            outputs += await asyncio.gather(on_rank(0, long), on_rank(0, middle), on_rank(1, short))
            assert_parity(llm, outputs)
        finally:
            llm.shutdown()

    asyncio.run(check())


@full
def test_lockstep_under_external_balancing(tmp_path):
    model = str(tiny.save(tmp_path, "granitemoe"))
    common = ["--skip-tokenizer-init", "--dtype", "float32", "--enable-expert-parallel"]
    common += ["--data-parallel-size", "2", "--data-parallel-address", "127.0.0.1"]
    common += ["--data-parallel-rpc-port", str(get_open_port())]
    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "HW_PLUGIN_THREADS": "1"}
    with ExitStack() as stack:
        servers = [
            stack.enter_context(launch(model, *common, "--data-parallel-rank", rank, env=env))
            for rank in "01"
        ]
        for server in servers:
            server.wait_until_healthy()
        body = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
        for server in servers:
            # Each server has one engine, which is its rank 0.
            reply = post(server.url, rank=0, **body)
            assert reply.headers[RANK] == "0"
            tokens = reply.json()["choices"][0]["token_ids"]
            assert (
                tokens == reference_logprobs(model, [5, 6, 7, *tokens[:-1]], 4).argmax(1).tolist()
            )
            assert post(server.url, rank=1, **body).status_code == 400
        # A rank cannot go on without the other's experts, and must not hang.
        for process in servers[1].processes():
            process.kill()
        eventually(lambda: servers[0].process.poll() is not None, 60)
