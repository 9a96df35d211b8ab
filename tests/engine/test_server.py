"""A real `vllm serve` with no flags, driven by the openai client."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest
import requests

from hw_plugin.host import Host, claims
from tests.engine.http import (
    ALLOW_LISTED,
    alarms,
    assert_refuses_web_pages,
    assert_scores,
    eventually,
    metric,
)
from tests.engine.parity import SMOL, TEXTS
from tests.engine.servers import launch

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def servers():
    """Two, started at the same moment. The second has no compiler to find."""
    bare = {"PATH": os.path.dirname(sys.executable), "CXX": "/nonexistent", "CC": "/nonexistent"}
    with (
        launch(SMOL, env={"VLLM_LOGGING_LEVEL": "INFO"}) as first,
        launch(SMOL, *ALLOW_LISTED, env=bare | {"HW_PLUGIN_ISA": "portable"}) as second,
    ):
        first.wait_until_healthy()
        second.wait_until_healthy()
        yield first, second


def connect(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def client(servers):
    return connect(servers[0])


def complete(client, prompt="Once upon a time", extra=None, **options):
    options = {"max_tokens": 16, "temperature": 0} | options
    extra = {"return_token_ids": True} | (extra or {})
    return client.completions.create(
        model=SMOL, prompt=prompt, extra_body=extra, **options
    ).choices[0]


def test_two_default_servers_answer_side_by_side(servers):
    for server in servers:
        reply = connect(server).chat.completions.create(
            model=SMOL, messages=QUESTION, temperature=0, logprobs=True, top_logprobs=2
        )
        assert "Paris" in reply.choices[0].message.content


def test_only_listed_web_pages_may_call_it(servers):
    assert_refuses_web_pages(servers[1].url)
    assert requests.get(servers[0].url, headers={"Host": "app.example"}).status_code == 403


def test_one_model_can_be_retrieved(servers, client):
    assert client.models.retrieve(SMOL).max_model_len == 8192
    assert anthropic.Anthropic(base_url=servers[0].url, api_key="none").models.retrieve(SMOL).id
    with pytest.raises(openai.NotFoundError, match=f"These exist: '{SMOL}'"):
        client.models.retrieve("other")


def test_the_log_says_what_was_chosen_and_raises_no_alarm(servers):
    assert not alarms(servers[0])
    assert re.search(r"KV cache +[\d.]+ .iB \([\d,]+ bytes\)", servers[0].log.read_text())


def test_each_server_has_claimed_its_cache_and_not_taken_it(servers):
    for server in servers:
        limit = metric(server.url, "hw_plugin:kv_cache_limit_bytes")
        claimed = sum(claims.unused("").get(process.pid, 0) for process in server.processes())
        assert 0.8 * limit < claimed < 1.01 * limit


def test_the_engines_metrics(servers, client):
    url, steps = servers[0].url, "hw_plugin:replayed_steps_total"
    accepted = "vllm:spec_decode_num_accepted_tokens_total"
    before = metric(url, steps) + metric(url, accepted)
    complete(client, extra={"ignore_eos": True})
    eventually(lambda: "bandwidth_utilization{" in requests.get(f"{url}/metrics").text)
    assert metric(url, steps, engine="0") + metric(url, accepted) == before + 16
    assert metric(url, "hw_plugin:threads") == Host().threads()
    assert 190e6 < metric(url, "hw_plugin:weights_bytes") < 280e6
    assert metric(url, "hw_plugin:arithmetic_utilization") > 0
    assert metric(url, "hw_plugin:bandwidth_utilization") > 0
    eventually(lambda: metric(servers[1].url, "hw_plugin:slow_paths") >= 1)  # The portable kernels.


def test_streaming(client):
    request = {"model": SMOL, "messages": QUESTION, "temperature": 0}
    chunks = client.chat.completions.create(**request, stream=True)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert len(pieces) > 3
    assert "".join(pieces) == client.chat.completions.create(**request).choices[0].message.content


def test_parity_of_prompt_and_answer(client):
    assert_scores(complete(client, TEXTS[-1], logprobs=1, echo=True).model_dump())


def test_a_chunked_prompt_and_then_its_cached_prefix(servers, client):
    # Longer than the 2,048 tokens of one step.
    prompt = " ".join(f"{i}. {TEXTS[-1]}." for i in range(38))
    before = metric(servers[0].url, "vllm:prefix_cache_hits_total")
    for ending in (" In short,", " And so,"):
        choice = complete(client, prompt + ending, logprobs=0, max_tokens=24)
        assert len(choice.prompt_token_ids) > 2048
        assert_scores(choice.model_dump())
    assert metric(servers[0].url, "vllm:prefix_cache_hits_total") - before >= 2048


def test_seeds_repeat_in_any_company(client):
    def draw(seed, **options):
        return complete(client, temperature=1, top_p=0.9, seed=seed, **options).token_ids

    alone = draw(1)
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(draw, seed, frequency_penalty=0.5) for seed in (2, 3)]
        # A penalty in the batch sends every row through vLLM's own processing first.
        assert draw(1) == alone
        assert all(other.result() != alone for other in others)


def test_top_k_top_p_and_min_p(client):
    greedy = complete(client).token_ids
    assert complete(client, temperature=2, extra={"top_k": 1}).token_ids == greedy
    assert complete(client, temperature=2, top_p=1e-6).token_ids == greedy
    assert complete(client, temperature=2, extra={"min_p": 1.0}).token_ids == greedy
    choice = complete(client, temperature=2, seed=0, logprobs=3, extra={"top_k": 3})
    assert choice.token_ids != greedy
    assert all(len(top) <= 3 for top in choice.logprobs.top_logprobs)


def test_penalties(client):
    def distinct(**options):
        return len(set(complete(client, "a b a b a b a b a b", **options).token_ids))

    plain = distinct()
    assert distinct(frequency_penalty=2, presence_penalty=2) > plain
    assert distinct(extra={"repetition_penalty": 2}) > plain


def test_bias_allowed_tokens_bad_words_and_minimum_length(client):
    assert set(complete(client, logit_bias={"1000": 100}).token_ids) == {1000}
    assert set(complete(client, extra={"allowed_token_ids": [70, 900]}).token_ids) <= {70, 900}
    assert "Paris" in complete(client, TEXTS[1]).text
    assert "Paris" not in complete(client, TEXTS[1], extra={"bad_words": ["Paris"]}).text
    eager_to_stop = {"logit_bias": {"2": 100}, "extra": {"min_tokens": 5}}
    assert len(complete(client, **eager_to_stop).token_ids) == 6


def test_structured_output(client):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "capital": {"type": "boolean"}},
        "required": ["city", "capital"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = client.chat.completions.create(
        model=SMOL, messages=QUESTION, temperature=0, response_format=form, max_tokens=60
    )
    answer = json.loads(reply.choices[0].message.content)
    assert answer["city"] == "Paris"
    assert isinstance(answer["capital"], bool)


@pytest.mark.parametrize(
    "request_",
    [
        {"prompt": [10**6]},
        {"prompt": [-1]},
        {"prompt": [5] * 9000},
        {"logit_bias": {"99999999": 1}},
        {"logit_bias": {str(i): 1 for i in range(1025)}},
        {"extra": {"allowed_token_ids": list(range(1025))}},
        {"extra": {"min_tokens": 1, "stop_token_ids": list(range(200))}},
        {"extra": {"bad_words": [f"word{i}" for i in range(3000)]}},
        {"extra": {"min_tokens": 1, "stop_token_ids": [2**40]}},
        {"seed": 2**70},
    ],
    ids=lambda request: str(request)[:40],
)
def test_a_bad_request_is_refused_and_the_engine_lives(client, request_):
    with pytest.raises(openai.BadRequestError):
        complete(client, **request_)
    assert complete(client).text


def test_no_kernel_thread_runs_while_idle(servers, client):
    def cpu_times():
        tasks = [t for p in servers[0].processes() for t in Path(f"/proc/{p.pid}/task").iterdir()]
        ours = [task for task in tasks if (task / "comm").read_text() == "hw-kernels\n"]
        return [(task / "stat").read_text().split()[13:15] for task in ours]

    complete(client)
    time.sleep(0.5)
    before = cpu_times()
    time.sleep(1)
    assert len(before) == Host().threads() - 1
    assert cpu_times() == before


def test_doctor_shows_a_running_engines_slow_path(servers):
    doctor = os.path.join(os.path.dirname(sys.executable), "hw-plugin")
    report = subprocess.run([doctor, "doctor"], capture_output=True, text=True, check=True).stdout
    assert "HW_PLUGIN_ISA caps the kernels at portable" in report
    assert servers[1].log.read_text().count("caps the kernels") == 1
