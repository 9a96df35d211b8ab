"""Data parallelism, and routing by rank, on real servers."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModel, AutoTokenizer
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.network_utils import get_open_port
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import DPAsyncMPClient

from hw_plugin.host import Host
from tests.engine import tiny
from tests.engine.http import RANK, eventually, metric, post
from tests.engine.parity import SMOL, scored
from tests.engine.servers import launch

SMALL = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_PLUGINS": "hw_plugin",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}
CHAT = [{"role": "user", "content": "Hi"}]
GENERATING = [
    ("/v1/completions", {"prompt": "Hi", "max_tokens": 3}),
    ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 3}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 3}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Quick, and with a real tokenizer."""
    folder = tmp_path_factory.mktemp("llama")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return str(tiny.save(folder, "llama", vocab_size=49152, max_position_embeddings=4096))


def served(url):
    return [metric(url, "vllm:request_success_total", engine=str(rank)) for rank in (0, 1)]


def assert_served(url, before, ranks):
    expected = [count + ranks.count(rank) for rank, count in enumerate(before)]
    eventually(lambda: served(url) == expected, 10)


class TestInternalBalancing:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model):
        with launch(model, "--data-parallel-size", "2", env=SMALL) as server:
            server.wait_until_healthy()
            yield server

    def test_ranks_split_the_cores(self, server):
        engines = [p for p in server.processes() if "EngineCore" in " ".join(p.cmdline())]
        first, second = (set(engine.cpu_affinity()) for engine in engines)
        assert first | second == set(server.process.cpu_affinity())
        assert not first & second or len(Host().cores()) == 1

    def test_200_mixed_requests_each_land_where_they_should(self, server):
        rng, before = random.Random(0), served(server.url)
        plans = [
            (rng.choice([0, 1, 1, None]), *rng.choice(GENERATING), rng.random() < 0.5)
            for _ in range(200)
        ]

        def send(plan):
            rank, route, body, stream = plan
            reply = post(server.url, route, rank, stream=stream, **body)
            assert reply.ok and reply.text
            assert rank in (None, int(reply.headers[RANK]))
            return int(reply.headers[RANK])

        with ThreadPoolExecutor(200) as pool:
            ranks = list(pool.map(send, plans))
        assert_served(server.url, before, ranks)
        assert {rank for rank, plan in zip(ranks, plans, strict=True) if plan[0] is None} == {0, 1}

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_call_over_several_ranks_lists_them(self, server, stream):
        body = {"prompt": ["Hi"] * 8, "max_tokens": 2, "stream": stream}
        assert post(server.url, **body).headers[RANK] == "0,1"
        assert post(server.url, rank="1 ", **body).headers[RANK] == "1"

    @pytest.mark.parametrize(
        "rank", ["", "one", "-1", "2", "1.0", "0,1", "1_0", "9" * 5000], ids=len
    )
    def test_bad_ranks(self, server, rank):
        for route, body in GENERATING:
            for stream in (False, True):
                reply = post(server.url, route, rank, stream=stream, **body)
                assert reply.status_code == 400
                assert "from 0 to 1" in reply.json()["error"]["message"]

    def test_an_abort_reaches_its_engine_and_utilities_reach_all(self, server):
        def busy():
            usage = post(server.url, "/v1/hw_plugin/get_memory_usage").json()
            return [rank["free_blocks"] < rank["num_blocks"] - 1 for rank in usage]

        eventually(lambda: busy() == [False, False])
        post(server.url, "/v1/hw_plugin/init_metric")
        body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with post(server.url, rank=1, **body):
            eventually(lambda: busy() == [False, True])
        eventually(lambda: busy() == [False, False])
        idle, used = post(server.url, "/v1/hw_plugin/get_latency").json()
        assert len(idle["tokens"]) == 0 < len(used["tokens"]) < 4000


@pytest.mark.full
def test_pooling_routes(model):
    options = "--data-parallel-size", "2", "--api-server-count", "1", "--runner", "pooling"
    with launch(model, *options, env=SMALL) as server:
        server.wait_until_healthy()
        before, answers = served(server.url), []
        for rank in (1, 1, 0):
            for route, body in (
                ("/v1/embeddings", {"input": ["Hi", "there"]}),
                ("/pooling", {"input": ["Hi", "there"], "task": "embed"}),
                ("/score", {"text_1": "Hi", "text_2": "there"}),
            ):
                reply = post(server.url, route, rank, **body)
                assert (reply.status_code, reply.headers[RANK]) == (200, str(rank))
                assert post(server.url, route, 2, **body).status_code == 400
                answers.append(reply.json()["data"])
        assert_served(server.url, before, [1] * 12 + [0] * 6)
    ours = torch.tensor(answers[0][0]["embedding"])
    tokens = AutoTokenizer.from_pretrained(model)("Hi", return_tensors="pt")
    theirs = AutoModel.from_pretrained(model)(**tokens).last_hidden_state[0, -1]
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.999


@pytest.mark.full
def test_under_hybrid_balancing_the_rank_is_local(model):
    common = ["--data-parallel-size", "4", "--data-parallel-size-local", "2"]
    common += ["--data-parallel-hybrid-lb", "--api-server-count", "1"]
    common += ["--data-parallel-address", "127.0.0.1"]
    common += ["--data-parallel-rpc-port", str(get_open_port())]
    with (
        launch(model, *common, "--data-parallel-start-rank", "0", env=SMALL) as first,
        launch(model, *common, "--data-parallel-start-rank", "2", env=SMALL) as second,
    ):
        for server, start in ((first, 0), (second, 2)):
            server.wait_until_healthy()
            for rank in (0, 1, 1):
                assert post(server.url, rank=rank, prompt="Hi").headers[RANK] == str(rank)
            counts = [
                metric(server.url, "vllm:request_success_total", engine=str(start + rank))
                for rank in (0, 1)
            ]
            assert counts == [1, 2]
            assert post(server.url, rank=2, prompt="Hi").status_code == 400


@pytest.mark.full
def test_dp_async_client_with_several_engines(model):
    async def check():
        args = AsyncEngineArgs(model, data_parallel_size=2, kv_cache_memory_bytes=1 << 24)
        llm = AsyncLLM.from_engine_args(args)
        # vLLM builds this class only for one engine. Its subclass adds nothing that it lacks.
        client = llm.engine_core
        client.__class__ = DPAsyncMPClient
        try:
            stream = llm.generate("Hi", scored(4000), "long", data_parallel_rank=1)
            await anext(stream)
            await llm.abort("long")
            usage = await client.get_memory_usage()
            assert all(rank["free_blocks"] == rank["num_blocks"] - 1 for rank in usage)
            idle, used = await client.get_latency()
            assert len(idle["tokens"]) == 0 < len(used["tokens"]) < 4000
            await client.call_utility_async("init_metric")
            assert [rank["tokens"] for rank in await client.get_latency()] == [[], []]
        finally:
            llm.shutdown()

    asyncio.run(check())
