"""A KV cache that is too small, or an adapter that cannot load, gets its cause and remedy."""

import re
import shutil

import pytest

import hijacks
from hw_plugin import Refusal
from hw_plugin_tools import forecast
from tests.engine import http, servers, test_lora, tiny
from tests.engine.test_mistakes import last_words

FLAGS = "--skip-tokenizer-init", "--dtype", "float32"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    hijacks.install()
    tiny.import_architecture(folder := tiny.save(tmp_path_factory.mktemp("model"), "llama"))
    return folder


def doctor(model, *flags):
    return forecast.of(forecast.configure(str(model), [*FLAGS, *map(str, flags)]))


def cache_of(model, blocks):
    config = forecast.configure(str(model), FLAGS)
    return "--kv-cache-memory-bytes", str(forecast.cache_bytes(config, 32 * blocks))


def test_the_doctor_and_the_server_refuse_a_cache_that_is_a_block_short(model):
    flags = "--max-model-len", "128", *cache_of(model, 4)  # vLLM keeps one block back.
    with pytest.raises(Refusal, match="Pass --max-model-len 96 or less") as refusal:
        doctor(model, *flags)
    assert last_words(model, *FLAGS, *flags) == str(refusal.value)
    # The length that it advises fits, and one that is not given is shortened.
    for flags in (("--max-model-len", "96", *cache_of(model, 4)), cache_of(model, 2)):
        forecast.check_cache(forecast.configure(str(model), [*FLAGS, *flags]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--kv-cache-memory-bytes", "1000"), "too small for any request"),
        (("--num-gpu-blocks-override", "3", "--max-model-len", "65"), "holds about 64 tokens"),
    ],
)
def test_the_doctor_refuses_other_small_caches(model, flags, message):
    with pytest.raises(Refusal, match=message):
        doctor(model, *flags)


def test_the_doctor_takes_a_cache_that_holds_only_a_window(tmp_path):
    tiny.import_architecture(model := tiny.save(tmp_path, "mistral", max_position_embeddings=8192))
    flags = "--max-model-len", "8192", "--max-num-batched-tokens", "64"
    config = forecast.configure(str(model), [*FLAGS, *flags, "--kv-cache-memory-bytes", "600000"])
    forecast.check_cache(config)
    assert forecast.cache_bytes(config, 8192) == forecast.cache_bytes(config, 1024)


def test_the_doctor_counts_recurrent_states(tmp_path):
    tiny.import_architecture(model := tiny.save(tmp_path, "mamba2"))
    with pytest.raises(Refusal, match="too small for any request"):
        doctor(model, "--kv-cache-memory-bytes", 1000)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    test_lora.save_adapters(model, folder, [(4, ["q_proj"]), (32, ["q_proj"])])
    (folder / "converted").mkdir()
    for name in ("converted/adapter.gguf", "blob"):
        (folder / name).write_bytes(b"GGUF" + bytes(20))
    for name, file in (("config", "adapter_config.json"), ("cut", "adapter_model.safetensors")):
        (shutil.copytree(folder / "1", folder / name) / file).write_text("{")
    return folder


@pytest.mark.parametrize(
    ("path", "message"),
    [
        *((path, "is in GGUF.*PEFT") for path in ("converted/adapter.gguf", "converted", "blob")),
        ("1/adapter_model.safetensors", "is a file. Name a folder"),
        ("missing", "There is no file or folder"),
        (".", "lacks its configuration"),
        ("config", "adapter_config.json cannot be read"),
        ("2", "rank 32 .* Raise --max-lora-rank"),
    ],
)
def test_the_doctor_refuses_an_adapter(model, adapters, path, message):
    with pytest.raises(Refusal, match=message):
        doctor(model, "--enable-lora", "--lora-modules", f"mine={adapters / path}")


def test_the_server_refuses_a_gguf_adapter(model, adapters):
    flags = "--enable-lora", "--lora-modules", f"mine={adapters}/converted/adapter.gguf"
    assert re.match("The LoRA adapter 'mine' .* is in GGUF", last_words(model, *FLAGS, *flags))


def test_a_fault_that_only_the_engine_finds_is_the_last_line(model, adapters):
    flags = "--enable-lora", "--lora-modules", f"mine={adapters}/cut"
    with servers.launch(str(model), *FLAGS, *flags) as server:
        http.eventually(lambda: server.process.poll() is not None, 300)
        last = server.log.read_text().splitlines()[-1]
    assert last.startswith("An adapter in --lora-modules cannot be loaded"), last


def test_a_running_server_answers_400_to_a_gguf_adapter(model, adapters):
    flags = "--enable-lora", "--lora-modules", f"good={adapters}/1"
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with servers.launch(str(model), *FLAGS, *flags, env=env) as server:
        server.wait_until_healthy()
        given = {"lora_name": "mine", "lora_path": str(adapters / "blob")}
        reply = http.post(server.url, "/v1/load_lora_adapter", **given)
        assert (reply.status_code, "is in GGUF" in reply.text) == (400, True)
        assert http.post(server.url, model="good", prompt=[3, 4], max_tokens=2).ok
