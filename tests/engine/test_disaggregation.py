"""Prefill and decode on separate servers, started by the commands in the manual."""

import contextlib
import os
import random
import re
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import torch

from hw_plugin_tools.bench.server import running
from tests.engine.http import RANK, assert_scores, eventually, metric, post
from tests.engine.parity import SMOL

PAGE = (Path(__file__).parents[2] / "docs/disaggregation.md").read_text()
*SERVICES, QUESTION = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)
PREFILLER, DECODER, ROUTER = (f"http://127.0.0.1:{port}" for port in (8110, 8120, 8100))
ENV = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_PLUGINS": "hw_plugin",
}
LEASE = 30
TO_DECODER = {"do_remote_decode": True, "do_remote_prefill": False}
rng = random.Random(0)


def one_rank(command):
    quick_start = "VLLM_WORKER_MULTIPROC_METHOD=fork "
    return quick_start + re.sub(r"--(intra-node-)?data-parallel-size 2", "", command)


def push(command):
    return one_rank(command).replace("NixlConnector", "NixlPushConnector")


@pytest.fixture(
    scope="module",
    params=[one_rank, *(pytest.param(edit, marks=pytest.mark.full) for edit in (str, push))],
    ids=["one-rank", "as-documented", "push"],
)
def servers(request):
    with contextlib.ExitStack() as stack:
        started = [
            stack.enter_context(running(["bash", "-c", request.param(command)], url, ENV))
            for command, url in zip(SERVICES, (PREFILLER, DECODER, ROUTER), strict=True)
        ]
        for server in started:
            server.wait_until_healthy()
        yield started
        for server in started:
            print(server.log.read_text()[-3000:])


@pytest.fixture(autouse=True)
def _own_prompts(request):
    """A test's prompts must not depend on how many tries an earlier one needed."""
    rng.seed(request.node.name)


def ranks(url):
    return range(len(post(url, "/v1/hw_plugin/get_memory_usage").json()))


def request_for(length, **options):
    """A new prompt of `length` tokens, so that no prefix cache has it."""
    words = ["red", "green", "blue", "cat", "dog", "house", "tree", "water", "and", "the"]
    prompt = "".join(f" {word}" for word in rng.choices(words, k=length))
    fixed = {"temperature": 0, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    return {"model": SMOL, "prompt": prompt, "max_tokens": 48} | fixed | options


def choice_of(reply):
    assert reply.ok, reply.text
    return reply.json()["choices"][0]


def assert_exact(*choices):
    """Against the decoder's own computation of each prompt, bit for bit.

    One short reply cannot be held to transformers' float32: on about one prompt in a thousand,
    bfloat16's rounding alone exceeds the limit on the mean.
    """
    for choice in choices:
        same = {"prompt": choice["prompt_token_ids"], "cache_salt": uuid.uuid4().hex}
        local = choice_of(post(DECODER, **request_for(0) | same))
        assert choice["token_ids"] == local["token_ids"]
        # As float32, since the router rewrites numbers and may change a double's last digit.
        found, own = (torch.tensor(each["logprobs"]["token_logprobs"]) for each in (choice, local))
        assert found.equal(own)


def transferred():
    return metric(DECODER, "vllm:external_prefix_cache_hits_total")


def all_free(url):
    usage = post(url, "/v1/hw_plugin/get_memory_usage").json()
    print(url, usage)
    idle = all(rank["free_blocks"] == rank["num_blocks"] - 1 for rank in usage)
    return idle and metric(url, "vllm:kv_cache_usage_perc") == 0


def test_the_manuals_question(servers):
    assert "Paris" in subprocess.check_output(["bash", "-c", QUESTION], text=True)


def test_nixls_thread_sleeps_while_idle(servers):
    """Without the hijack nixl_idle, one thread of each engine is always runnable."""

    def runnable():
        tasks = [t for p in servers[0].processes() for t in Path(f"/proc/{p.pid}/task").iterdir()]
        return [t for t in tasks if (t / "stat").read_text().rpartition(") ")[2][0] == "R"]

    eventually(lambda: not runnable(), 10)


def test_parity_with_the_prompts_kv_from_the_prefiller(servers):
    choices = []
    for length in (1, 32, 33, 300) * 2:
        before = transferred()
        choices.append(choice_of(post(ROUTER, **request_for(length))))
        assert len(choices[-1]["prompt_token_ids"]) == length
        # The decoder may compute the last token again, for its logits.
        assert transferred() - before in (length - 1, length)
    assert_scores(*choices)
    assert_exact(*choices)
    for url, server in zip((PREFILLER, DECODER), servers, strict=False):
        assert all(metric(url, "vllm:request_success_total", engine=str(r)) for r in ranks(url))
        assert "not assigning ranks" not in server.log.read_text()


def prefilled(body, **pairing):
    # The push connector pairs the two halves by their id.
    body = body | {"request_id": uuid.uuid4().hex}
    first = body | {"max_tokens": 1, "kv_transfer_params": TO_DECODER | pairing}
    given = post(PREFILLER, **first).json()["kv_transfer_params"]
    return body | {"kv_transfer_params": given | pairing}


def test_a_proxy_that_assigns_no_ranks_gets_right_answers_and_one_warning(servers):
    before = transferred()
    replies = [post(DECODER, **prefilled(request_for(50))) for _ in range(3)]
    assert_exact(*map(choice_of, replies))
    assert all(RANK in reply.headers for reply in replies)
    assert transferred() - before >= 3 * 49
    assert servers[1].log.read_text().count("not assigning ranks") == (len(ranks(DECODER)) > 1)


def test_a_client_that_leaves_a_decoder_that_has_the_wrong_id(servers):
    """A push goes by the id, so this one never starts. Only nixl_push ends the wait."""
    body = prefilled(request_for(100, max_tokens=4000))
    with pytest.raises(requests.Timeout):
        post(DECODER, timeout=3, **body | {"request_id": "never-prefilled"})
    eventually(lambda: all_free(DECODER), LEASE)
    assert_exact(choice_of(post(ROUTER, **request_for(20))))


def test_transfer_parameters_that_no_prefiller_gave(servers):
    body = prefilled(request_for(100))
    given = body["kv_transfer_params"]
    for odd in ({"do_remote_prefill": True}, given | {"remote_port": "x"}, given | {"tp_size": 0}):
        assert post(DECODER, **body | {"kv_transfer_params": odd}).status_code == 400
    if "NixlPushConnector" not in servers[1].process.args[-1]:
        for blocks in ([[1]], [[10**9] * 4], [[1], [2]]):
            odd = {"kv_transfer_params": given | {"remote_block_ids": blocks}}
            # The manual's decoder computes what it fails to load.
            assert_exact(choice_of(post(DECODER, **body | request_for(100) | odd)))
    assert_exact(choice_of(post(ROUTER, **request_for(20))))


@pytest.mark.full
def test_a_lease_that_ends_before_the_decoder_asks_ends_the_wait(servers):
    body = prefilled(request_for(100))
    eventually(lambda: all_free(PREFILLER), 2 * LEASE + 15)
    assert_exact(choice_of(post(DECODER, timeout=60, **body)))
    eventually(lambda: all_free(DECODER), LEASE)
    assert_exact(choice_of(post(ROUTER, **request_for(20))))


@pytest.mark.full
def test_50_clients_that_leave_free_every_block(servers):
    def leave(plan):
        wait, body = plan
        with contextlib.suppress(StopIteration, requests.Timeout, requests.ConnectionError):
            reply = post(ROUTER, timeout=wait, **body)
            next(reply.iter_lines())  # Those that get this far leave in mid-decode.
            reply.close()

    plans = [
        (0.01 * 1.2**i, request_for(rng.choice([3, 40, 120]), max_tokens=4000, stream=True))
        for i in range(50)
    ]
    rng.shuffle(plans)
    with ThreadPoolExecutor(50) as pool:
        list(pool.map(leave, plans))
    busy = "vllm:num_requests_running", "vllm:num_requests_waiting"
    eventually(lambda: not any(metric(PREFILLER, name) for name in busy))
    eventually(lambda: all_free(PREFILLER) and all_free(DECODER), LEASE + 15)
    assert all(requests.get(f"{server.url}/health").ok for server in servers)
    assert_exact(choice_of(post(ROUTER, **request_for(20))))


@pytest.mark.full
def test_a_killed_prefiller_costs_only_the_requests_in_flight(servers):
    """Last, because the prefiller stays dead."""
    promised = [prefilled(request_for(150)) for _ in range(8)]
    victims = servers[0].processes()
    with ThreadPoolExecutor(16) as pool:
        flying = [pool.submit(post, ROUTER, **request_for(100)) for _ in range(4)]
        flying += [pool.submit(post, DECODER, **body) for body in promised[:6]]
        time.sleep(0.05)
        for process in victims:
            process.kill()
        flying += [pool.submit(post, DECODER, **body) for body in promised[6:]]
        replies = [future.result() for future in flying]
    assert all(reply.ok or reply.status_code >= 500 for reply in replies)
    after = [post(DECODER, rank=rank, **request_for(10)) for rank in ranks(DECODER)]
    for reply in [*(reply for reply in replies if reply.ok), *after]:
        assert_exact(choice_of(reply))
    eventually(lambda: all_free(DECODER), LEASE + 15)
