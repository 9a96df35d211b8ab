"""`vllm serve` with no flag starts, and opens nothing to others."""

import os
import re
import socket
import subprocess
import sys

import psutil
import pytest
import torch
from vllm.utils.network_utils import get_open_port

from hw_plugin_tools.bench.server import VLLM, running
from tests.engine import http, tiny
from tests.engine.parity import SMOL, assert_parity, engine, random_prompts, scored

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_a_cached_model_with_the_hub_away_answers_on_loopback_alone():
    from vllm import EngineArgs

    EngineArgs(SMOL).create_model_config()  # As any earlier start, it notes where `main` points.
    port = get_open_port()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        command = [*VLLM, "serve", SMOL, "--port", str(port)]
        with running(command, f"http://127.0.0.1:{port}", env) as server:
            server.wait_until_healthy()
            body = {"model": SMOL, "messages": QUESTION, "temperature": 0}
            assert "Paris" in http.post(server.url, "/v1/chat/completions", **body).text
            sockets = server.process.net_connections()
            assert {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
            assert "--host 0.0.0.0" in server.log.read_text()
            assert "cannot be reached" in server.log.read_text()
            assert [line for line in http.alarms(server) if "cannot be reached" not in line] == []


@pytest.mark.parametrize(
    ("flags", "host"),
    [
        ([], "127.0.0.1"),
        (["--api-key", ""], "127.0.0.1"),
        (["--api-key", "k", "--grpc"], "127.0.0.1"),
        (["--api-key", "k"], None),
        (["--host", "::"], "::"),
    ],
    ids=str,
)
def test_the_host(flags, host):
    assert parsed(*flags).host == host


def parsed(*flags):
    from vllm.entrypoints.common import cli_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    arguments = cli_args.make_arg_parser(FlexibleArgumentParser()).parse_args([*flags])
    cli_args.validate_parsed_serve_args(arguments)
    return arguments


REPORTS = """
from vllm.platforms import current_platform
from vllm.usage.usage_lib import is_usage_stats_enabled
from lmcache.usage_telemetry.identity import is_usage_tracking_enabled
print(is_usage_stats_enabled(), is_usage_tracking_enabled())
"""


def test_no_usage_is_reported(tmp_path):
    """It only asks whether they would, and starts nothing that could."""
    env = {name: x for name, x in os.environ.items() if not re.search("USAGE|TRACK", name)}
    env |= {"VLLM_CONFIG_ROOT": str(tmp_path)}
    said = subprocess.run([sys.executable, "-c", REPORTS], env=env, capture_output=True, text=True)
    assert said.stdout.endswith("False False\n"), said.stderr


def test_a_context_that_does_not_fit_is_shortened(tmp_path, capfd):
    # A token takes 512 KiB, so the whole context would take 2 TiB.
    sizes = {"head_dim": 128, "num_attention_heads": 256, "num_key_value_heads": 256}
    sizes |= {"hidden_size": 256, "initializer_range": 0.02}
    tiny.save(tmp_path, "llama", max_position_embeddings=1 << 22, **sizes)
    with engine(tmp_path, skip_tokenizer_init=True, kv_cache_memory_bytes=None) as llm:
        length = llm.llm_engine.vllm_config.model_config.max_model_len
        assert 1000 < length < psutil.virtual_memory().total >> 19
        assert_parity(llm, llm.generate(random_prompts([9]), scored(4)))
    assert re.search(rf"context +{length:,} tokens", "".join(capfd.readouterr()))


def test_cached_tokens_are_reported_unless_the_user_says_no():
    assert parsed().enable_prompt_tokens_details
    assert not parsed("--no-enable-prompt-tokens-details").enable_prompt_tokens_details


def answer_of_end_tokens(tmp_path, monkeypatch):
    """Has an engine in this process write only the last of its model's end tokens."""
    tiny.save(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7, 9]}')
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    threads = torch.get_num_threads()
    try:
        with tiny.start(tmp_path) as llm:
            params = scored(5, ignore_eos=False, allowed_token_ids=[9])
            (answer,) = llm.generate(random_prompts([5]), params)[0].outputs
    finally:
        tiny.forget_in_process_engine(threads)
    return [*answer.token_ids], answer.finish_reason


def test_an_engine_in_this_process_stops_at_every_end_token(tmp_path, monkeypatch):
    assert answer_of_end_tokens(tmp_path, monkeypatch) == ([9], "stop")


def test_a_restarted_server_does_not_repeat_its_samples():
    code = "from tests.engine.test_defaults import parsed; print(parsed().seed)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert int(printed.split()[-1]) not in (0, parsed().seed)
    assert parsed("--seed", "0").seed == 0


def test_the_rust_front_end_is_refused(monkeypatch):
    from vllm import EngineArgs

    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(ValueError, match="Unset VLLM_USE_RUST_FRONTEND"):
        EngineArgs(SMOL).create_engine_config()
