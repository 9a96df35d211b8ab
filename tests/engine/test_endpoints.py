"""The utilities over HTTP."""

import json
from pathlib import Path

import anthropic
import pytest
import requests

import hijacks
from hw_plugin.features.utilities import calls
from hw_plugin_tools import cli
from tests.engine.parity import SMOL
from tests.engine.servers import launch

KEY = {"Authorization": "Bearer secret"}
ROUTES = [
    *(f"hw_plugin/{call.__name__}" for call in calls.ENGINE),
    *(call.__name__ for call in calls.PROFILE),
]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    env = {
        "VLLM_PLUGINS": "hw_plugin",
        "HW_PLUGIN_PROFILE_DIR": str(tmp_path_factory.mktemp("profiles")),
        "HW_PLUGIN_PACK_BF16": "off",  # So that the weights take the checkpoint's size.
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    options = "--api-key", "secret", "--distributed-executor-backend", "mp"
    with launch(SMOL, *options, env=env) as server:
        server.wait_until_healthy()
        yield server.url


def post(url, route, **options):
    return requests.post(f"{url}/v1/{route}", headers=KEY, timeout=120, **options)


def ask(url, route, **body):
    reply = post(url, route, json=body)
    assert reply.ok, reply.text
    return reply.json()


def test_every_method(url):
    ask(url, "hw_plugin/init_metric", use_unchunk_sched=True, min_prefill_batch=2)
    ask(url, "start_scheduler_profile")
    ask(url, "completions", prompt=[[5] * 9, [6] * 9], max_tokens=4, ignore_eos=True)
    (profile,) = ask(url, "stop_scheduler_profile")
    assert Path(profile["chart"]).exists()
    assert profile["summary"]["scheduled_tokens"] == {"min": 2, "mean": 6, "max": 18}
    assert ask(url, "hw_plugin/get_latency")[0]["tokens"] == [18, 2, 2, 2]
    query = "get_hfu_info?batch=2&input_len=9&output_len=4"
    (info,) = requests.get(f"{url}/v1/hw_plugin/{query}", headers=KEY, timeout=120).json()
    assert info["prefill"]["hfu"] > 0 < info["decode"]["bandwidth_utilization"]
    assert post(url, "hw_plugin/get_hfu_info", json=[2, 9, 4]).json() == [info]
    # The checkpoint's 134,515,008 parameters, in bfloat16.
    assert ask(url, "hw_plugin/get_memory_usage")[0]["weights_bytes"] == 269_030_016
    assert ask(url, "hw_plugin/recapture_model", prefill_graph=True, input_len=99)[0][
        "prefill_graph"
    ]
    assert ask(url, "hw_plugin/response_remote_alloc_once")[0]["finished_recving"] == []
    assert not post(url, "hw_plugin/init_metric?use_unchunk_sched=False").json()[0][
        "use_unchunk_sched"
    ]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        *((f'{{"min_prefill_batch": {v}}}', 400) for v in (0, -1, 10**6, 10**40, '"2"', "NaN")),
        ('{"use_unchunk_sched": 1}', 400),
        ('{"self": 1}', 400),
        ("{not json", 400),
        (b"\xff\xfe\xfd", 400),
        ("[" * 3000, 400),
        ("7", 400),
        (" " * 5000, 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_arguments(url, body, status):
    reply = post(url, "hw_plugin/init_metric", data=body)
    assert reply.status_code == status
    assert reply.json()["error"]["message"]
    assert ask(url, "completions", prompt="Hi", max_tokens=1)["choices"]


def test_stop_without_start(url):
    assert post(url, "stop_scheduler_profile").status_code == 400


def test_no_key_no_answer(url):
    assert {requests.post(f"{url}/v1/{route}").status_code for route in ROUTES} == {401}
    listed = requests.get(f"{url}/openapi.json", headers=KEY).json()["paths"]
    assert {"/invocations", "/tokenize", "/sleep", "/v1/hw_plugin/patches"} <= listed.keys()
    answered = {
        path
        for path in (*listed, "/metrics", "/docs", "/openapi.json", "/health/x", "/added_later")
        for method in ("GET", "POST", "OPTIONS")
        if requests.request(method, url + path).status_code != 401
    }
    assert answered == {"/health", "/ping"}
    asked = {"Origin": "http://127.0.0.1", "Access-Control-Request-Method": "POST"}
    preflight = requests.options(f"{url}/metrics", headers=asked)
    assert "access-control-allow-methods" in preflight.headers
    assert requests.get(f"{url}/metrics", headers=KEY).ok


def test_anthropics_clients_may_send_the_key_in_either_header(url):
    def ask_with(key):
        client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)
        said = [{"role": "user", "content": "Hi"}]
        return client.messages.create(model=SMOL, messages=said, max_tokens=2)

    assert ask_with("secret").content
    with pytest.raises(anthropic.AuthenticationError):
        ask_with("other")
    for key, status in (("secret", 200), ("other", 401)):  # Some clients send only this header.
        assert requests.get(f"{url}/v1/models", headers={"x-api-key": key}).status_code == status


def test_patches_in_every_process(url, capsys):
    assert cli.main(["patches", "--url", url]) == 2
    assert "--api-key" in capsys.readouterr().err
    assert cli.main(["patches", "--url", f" {url}/v1/", "--api-key", "secret", "--json"]) == 0
    server, core, worker = processes = json.loads(capsys.readouterr().out)
    assert len({process["pid"] for process in processes}) == 3
    states = [{entry["name"]: entry["state"] for entry in p["hijacks"]} for p in processes]
    assert all(found.keys() == {hijack.name for hijack in hijacks.declared()} for found in states)
    assert {state for found in states for state in found.values()} <= {"active", "pending"}
    assert (server["process"], states[0]["dp_rank_routing"]) == ("API server", "active")
    assert (core["process"], states[1]["scheduler_profile"]) == ("engine 0", "active")
    assert (worker["process"], states[2]["block_tables"]) == ("engine 0, worker 0", "active")
