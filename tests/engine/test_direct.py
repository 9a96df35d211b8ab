"""An encoder's direct path gives what the scheduler's does, and keeps its features."""

import csv
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from vllm import PoolingParams
from vllm.exceptions import VLLMValidationError

from hw_plugin.config import slow_paths
from tests.engine import http
from tests.engine.parity import TEXTS, engine, on_runner
from tests.engine.servers import launch
from tests.engine.test_pooling import EMBEDDER, RERANKER

full = pytest.mark.full
MANY = [f"{text} {number}" for number in range(30) for text in TEXTS]
LONG = [101, *[2773] * 248, 102]
TOO_LONG = ["short", "fine", "word " * 700]


def scheduled(llm):
    """The count of requests that the usual way has brought to the worker."""

    def count(runner):
        if not hasattr(runner, "seen"):
            runner.seen, add = [], runner.add_requests
            runner.add_requests = lambda step: (
                runner.seen.extend(step.scheduled_new_reqs),
                add(step),
            )
        return len(runner.seen)

    return on_runner(llm, count)


def embed(llm, texts, **options):
    return torch.tensor([x.outputs.embedding for x in llm.embed(texts, use_tqdm=False, **options)])


def vectors(llm):
    raw = PoolingParams(use_activation=False)
    return torch.cat(
        [embed(llm, MANY), embed(llm, TEXTS[0]), embed(llm, TEXTS, pooling_params=raw)]
    )


def scores(llm):
    return torch.tensor([x.outputs.score for x in llm.score("Which city?", MANY, use_tqdm=False)])


def token_vectors(llm):
    return torch.cat([x.outputs.data for x in llm.encode(TEXTS, pooling_task="token_embed")])


@pytest.mark.parametrize(
    ("model", "run", "options"),
    [
        (EMBEDDER, vectors, {}),
        pytest.param(RERANKER, scores, {}, marks=full),
        pytest.param(
            EMBEDDER, token_vectors, {"pooler_config": {"task": "token_embed"}}, marks=full
        ),
    ],
)
def test_without_the_hijack_the_scheduler_gives_the_same_bits(model, run, options):
    with engine(model, max_num_seqs=16, **options) as llm:
        scheduled(llm)
        direct = run(llm)
        assert scheduled(llm) == 0
        llm.llm_engine.engine_core.batches.engine = None  # As it is with the hijack off.
        assert torch.equal(run(llm), direct)
        assert scheduled(llm) > 0


def spoil(runner, token, how):
    def hook(_, args, kwargs, hidden):
        rows = kwargs["input_ids"] == token
        if how == "raise" and rows.any():
            raise RuntimeError("a spoilt token")
        return torch.where(rows[:, None], torch.nan, hidden)

    runner.spoiling = runner.model.register_forward_hook(hook, with_kwargs=True)


def test_sleep_faults_and_the_utilities(monkeypatch, tmp_path):
    monkeypatch.setenv("HW_PLUGIN_PROFILE_DIR", str(tmp_path))
    with engine(EMBEDDER, enable_sleep_mode=True) as llm:
        expected, core = embed(llm, TEXTS), llm.llm_engine.engine_core
        llm.sleep()
        ids = llm.get_tokenizer()(TEXTS[0]).input_ids
        llm.llm_engine.add_request("0", {"prompt_token_ids": ids}, PoolingParams(task="embed"))
        assert not llm.llm_engine.step()  # It is declined, and waits in the scheduler.
        llm.wake_up()
        while not (outputs := llm.llm_engine.step()):
            pass
        assert torch.equal(outputs[0].outputs.data, expected[0])
        token = llm.get_tokenizer().convert_tokens_to_ids("zebra")
        for how in "raise", "nan":
            on_runner(llm, lambda runner, how=how: spoil(runner, token, how))
            for name, text in enumerate([TEXTS[0], "a zebra", TEXTS[1]]):
                llm.llm_engine.add_request(str(name), text, PoolingParams(task="embed"))
            done = {}
            while llm.llm_engine.has_unfinished_requests():
                done |= {x.request_id: x for x in llm.llm_engine.step()}
            assert done["1"].outputs.data.numel() == 0
            assert torch.equal(torch.stack([done[x].outputs.data for x in "02"]), expected[:2])
            on_runner(llm, lambda runner: runner.spoiling.remove())
        with pytest.raises(
            VLLMValidationError, match=r"index 2 has 702 tokens.*truncate_prompt_tokens"
        ):
            embed(llm, TOO_LONG)
        # This leaves a batch with the engine, whose answer outgrows the socket's buffer.
        with pytest.raises(VLLMValidationError, match="index 600 "):
            embed(llm, ["a"] * 600 + TOO_LONG[-1:])
        scheduled(llm)
        core.start_scheduler_profile()
        embed(llm, TEXTS[0])
        with open(core.stop_scheduler_profile()["csv"]) as file:
            (row,) = csv.DictReader(file)
        assert [row[name] for name in ("admitted", "finished")] == ["1", "1"]
        assert row["prefill_tokens"] == str(len(ids))
        steps = core.get_latency()
        assert steps["tokens"][-1] == len(ids)
        assert len(steps["forward_s"]) == len(steps["step_s"])
        assert 0 < steps["forward_s"][-1] <= steps["step_s"][-1]
        assert scheduled(llm) == 0


def embeddings(server, texts, **more):
    return http.post(server.url, "/v1/embeddings", input=texts, **more)


def engine_process(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    (found,) = [child for child in children if "EngineCor" in child.name()]
    return found


def check_what_clients_send(server):
    (expected,) = embeddings(server, "word").json()["data"]
    assert embeddings(server, "word", encoding_format=None).json()["data"] == [expected]
    assert embeddings(server, [101, 2773, 102]).json()["data"] == [expected]
    # "Hello world" and "Zebra crossings" as LangChain sends them, in OpenAI's cl100k_base.
    for ids in [9906, 1917], [57, 51313, 93083]:
        refusal = embeddings(server, [[101, 2773, 102], ids])
        assert refusal.status_code == 400
        assert re.search("index 1 .*check_embedding_ctx_length=False", refusal.text)
    assert embeddings(server, [9906, 1917], add_special_tokens=False).ok


def check_a_short_text_and_a_sleep_beside_a_batch(server):
    url, count = server.url, 1000
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(embeddings, server, [LONG] * count)
        http.eventually(lambda: http.metric(url, "vllm:num_requests_waiting") > count / 2)
        before = embeddings(server, "Hello").json()["data"]
        assert http.metric(url, "vllm:num_requests_waiting") > count / 4
        assert http.post(url, "/sleep").ok
        assert reply.result().status_code == 503
        assert "put to sleep" in reply.result().text
    assert http.post(url, "/wake_up").ok
    assert embeddings(server, "Hello").json()["data"] == before


def test_a_server_batches_counts_and_drains():
    flags = "--enable-sleep-mode", "--shutdown-timeout", "200"  # For the batch, on a slow machine.
    with launch(EMBEDDER, *flags, env={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        server.wait_until_healthy()
        together = embeddings(server, MANY).json()
        with ThreadPoolExecutor(32) as pool:
            alone = [*pool.map(lambda text: embeddings(server, text).json(), MANY)]
        assert not [x for x in alone if "error" in x]
        assert [x["data"][0]["embedding"] for x in alone] == [
            x["embedding"] for x in together["data"]
        ]
        url, tokens = server.url, together["usage"]["prompt_tokens"]
        assert http.metric(url, "vllm:prompt_tokens_total") == 2 * tokens
        for name in "request_success_total", "e2e_request_latency_seconds_count":
            assert http.metric(url, f"vllm:{name}") == 2 * len(MANY)
        assert http.metric(url, "vllm:request_queue_time_seconds_sum") > 0
        assert http.metric(url, "vllm:num_requests_running") == 0
        assert http.metric(url, "vllm:iteration_tokens_total_count") < len(MANY)
        # The engine's answers to these outgrow the socket's buffer.
        assert len(embeddings(server, [[101, 102]] * 1000).json()["data"]) == 1000
        refusal = embeddings(server, TOO_LONG)
        assert refusal.status_code == 400
        assert "index 2 has 702 tokens" in refusal.json()["error"]["message"]
        assert embeddings(server, TOO_LONG, truncate_prompt_tokens=-1).status_code == 200
        assert [line for line in http.alarms(server) if "SECURITY" not in line] == []
        check_what_clients_send(server)
        check_a_short_text_and_a_sleep_beside_a_batch(server)

        def pause():
            assert http.post(url, "/pause?mode=wait").ok
            assert http.post(url, "/resume").ok

        def stop():  # A service manager signals every process at once.
            for pid in engine_process(server).pid, server.process.pid:
                os.kill(pid, signal.SIGTERM)

        for interrupt in pause, stop:
            with ThreadPoolExecutor() as pool:
                reply = pool.submit(embeddings, server, [LONG] * 120)
                http.eventually(lambda: http.metric(url, "vllm:num_requests_waiting") > 0)
                interrupt()
                assert len(reply.result().json()["data"]) == 120


@full
def test_the_scheduler_is_as_fair_and_survives_a_sleep():
    env = {"VLLM_SERVER_DEV_MODE": "1", "HW_PLUGIN_HIJACK_DIRECT_ENCODERS": "0"}
    with launch(EMBEDDER, "--enable-sleep-mode", env=env) as server:
        server.wait_until_healthy()
        check_a_short_text_and_a_sleep_beside_a_batch(server)


@full
def test_a_dead_engine_fails_the_requests_that_its_client_holds():
    with launch(RERANKER) as server:
        server.wait_until_healthy()
        refusal = http.post(server.url, "/rerank", query="why", documents=TOO_LONG).json()
        assert "index 2 has 704 tokens with its query" in refusal["error"]["message"]
        with ThreadPoolExecutor() as pool:
            documents = ["word " * 250] * 400
            reply = pool.submit(http.post, server.url, "/rerank", query="why", documents=documents)
            http.eventually(lambda: http.metric(server.url, "vllm:num_requests_waiting") > 0)
            engine_process(server).kill()
            assert reply.result().status_code == 500


@full
def test_without_the_hijack_a_long_input_is_not_named():
    with launch(EMBEDDER, env={"HW_PLUGIN_HIJACK_LONG_INPUTS": "off"}) as server:
        server.wait_until_healthy()
        assert "index" not in embeddings(server, TOO_LONG).json()["error"]["message"]


@full
def test_without_the_hijacks_foreign_ids_pass_null_fails_and_a_sleep_kills():
    names = "FOREIGN_TOKENS", "NULL_FIELDS", "ABORTED_POOLING"
    env = {f"HW_PLUGIN_HIJACK_{name}": "off" for name in names} | {"VLLM_SERVER_DEV_MODE": "1"}
    with launch(EMBEDDER, "--enable-sleep-mode", env=env) as server, ThreadPoolExecutor() as pool:
        server.wait_until_healthy()
        assert embeddings(server, [9906, 1917]).ok
        assert embeddings(server, "word", encoding_format=None).status_code == 400
        pool.submit(embeddings, server, [LONG] * 1000)
        http.eventually(lambda: http.metric(server.url, "vllm:num_requests_waiting") > 0)
        pool.submit(http.post, server.url, "/sleep")
        http.eventually(lambda: "output_handler failed" in server.log.read_text())


def test_an_encoder_that_needs_the_scheduler_says_so(monkeypatch):
    monkeypatch.setattr(slow_paths, "note", (notes := []).append)
    with engine(EMBEDDER, scheduling_policy="priority") as llm:
        scheduled(llm)
        embed(llm, TEXTS)
        assert scheduled(llm) == len(TEXTS)
    assert any("another scheduler or policy" in note for note in notes)
