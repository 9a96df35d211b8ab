"""The prompt cache on disk: a restored prompt has a computed one's bits, whatever goes wrong."""

import contextlib
import os
import random
import shutil
import signal
import stat
import subprocess
import threading
import time

import psutil
import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine.exceptions import EngineDeadError

from hw_plugin import Refusal
from hw_plugin.worker import kv_cache
from tests.engine import http, servers, tiny
from tests.engine import test_containment as containment
from tests.engine import test_families as families
from tests.engine import test_lora as lora
from tests.engine import test_speculation as speculation
from tests.engine.parity import bits, on_runner, scored

full = pytest.mark.full
WARNING = "The prompt cache c"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_PROMPT_CACHE", f" {tmp_path / 'My cache'} ")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    return tmp_path / "My cache"


def entries(cache):
    return sorted(cache.glob("*/*.kv"))


def tokens(seed, count=300):
    return random.Random(seed).choices(range(3, 250), k=count)


def ask(llm, seed=0, adapter=None, **prompt):
    """The answer, and how many tokens it took from the disk."""
    llm.sleep(level=0)  # It waits until all is saved.
    assert llm.reset_prefix_cache()
    llm.wake_up(tags=["scheduling"])
    prompt["prompt_token_ids"] = tokens(seed)
    (output,) = llm.generate(prompt, scored(40), lora_request=adapter, use_tqdm=False)
    llm.sleep(level=0)
    llm.wake_up(tags=["scheduling"])
    return bits(output), output.num_cached_tokens


def start(folder, name="llama", **options):
    return families.start(name, folder, **{"scheduler_cls": None} | options)


def serve(folder):
    options = "--skip-tokenizer-init", "--kv-cache-memory-bytes", str(1 << 24)
    return servers.launch(str(folder), *options)


def complete(server, seed=0):
    server.wait_until_healthy()
    options = {"temperature": 0, "logprobs": 1, "return_tokens_as_token_ids": True}
    reply = http.post(server.url, prompt=tokens(seed), ignore_eos=True, **options).json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"], cached


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "deepseek_v3", "glm_moe_dsa"])
def test_a_server_that_restarts_gives_the_same_bits(tmp_path, cache, name):
    folder = families.save(name, tmp_path / "model")
    with serve(folder) as server:
        computed, cached = complete(server)
        assert cached == 0
    with serve(shutil.copytree(folder, tmp_path / "copy")) as server:
        assert complete(server) == (computed, 288)
        assert http.metric(server.url, "vllm:external_prefix_cache_hits_total") == 288
        assert http.metric(server.url, "vllm:external_prefix_cache_queries_total") == 300
        assert http.metric(server.url, "vllm:kv_offload_load_bytes_total") > 0
        assert WARNING not in server.log.read_text()
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (cache, *cache.rglob("*")))


@full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("gemma3", "gemma4_text", "gpt_oss", "llama4_text", "mamba2")),
        *((name, {}) for name in ("lfm2", "granitemoehybrid")),
        ("qwen3_5_text", {"kv_cache_dtype": "fp8"}),
        ("deepseek_v3", {"tensor_parallel_size": 2}),
        ("qwen3_5_text", {"tensor_parallel_size": 2}),
        ("llama", {"pipeline_parallel_size": 2}),
        ("qwen3_5_text", {"speculative_config": speculation.NGRAM}),
        ("llama", {"speculative_config": ...}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_with_each_family_and_feature_in_a_crowd(tmp_path, cache, name, options):
    folder = families.save(name, tmp_path / "model")
    options = {k: speculation.by_model(folder) if v is ... else v for k, v in options.items()}
    requests = families.requests_for(name)
    with start(folder, name, **options) as llm:
        expected = [bits(families.run(llm, [request])[0]) for request in requests]
    with families.start(name, folder, **options) as llm:
        assert [*map(bits, families.run(llm, requests))] == expected
        assert families.counter(llm, "vllm:external_prefix_cache_hits") >= 128


def test_damage_costs_a_recomputation_and_one_line(tmp_path, cache, capfd):
    def change_a_byte():
        content = bytearray((file := max(entries(cache), key=os.path.getmtime)).read_bytes())
        content[-5] ^= 1
        file.write_bytes(content)

    def cut_short():
        for file in entries(cache):
            os.truncate(file, 100)

    with start(families.save("llama", tmp_path / "model")) as llm:
        expected, _ = ask(llm)
        for damage, lines in (
            (change_a_byte, 1),
            (cut_short, 1),
            (lambda: shutil.rmtree(cache), 0),
        ):
            capfd.readouterr()
            damage()
            assert ask(llm)[0] == expected
            assert "".join(capfd.readouterr()).count("WARNING") == lines
            assert ask(llm) == (expected, 288)


def test_a_write_that_fails_halfway_costs_one_line(tmp_path, cache, capfd):
    with start(families.save("llama", tmp_path / "model")) as llm:
        expected, _ = ask(llm)
        before = entries(cache)

        def fail(runner):
            from hw_plugin.features.prompt_cache import entry

            whole = entry.write

            def write(descriptor, path, content):
                whole(descriptor, path, content[:100])
                whole(os.open("/dev/full", os.O_WRONLY), path, content)

            entry.write = write

        on_runner(llm, fail)
        assert ask(llm, seed=1) == ask(llm, seed=1)
        assert ask(llm) == (expected, 288)
    assert sorted(cache.glob("*/*")) == before
    (line,) = [line for line in "".join(capfd.readouterr()).splitlines() if WARNING in line]
    assert "No space left" in line


@full
def test_a_disk_that_is_full_or_read_only(tmp_path, cache, capfd):
    cache.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", cache]).returncode:
        pytest.skip("mounting a small disk needs privilege")
    try:
        with start(families.save("llama", tmp_path / "model")) as llm:
            expected, _ = ask(llm)
            subprocess.run(["mount", "-o", "remount,ro", cache], check=True)
            assert ask(llm, seed=1) == ask(llm, seed=1)
            assert ask(llm) == (expected, 288)
            assert "".join(capfd.readouterr()).count("Read-only file system") == 1
            subprocess.run(["mount", "-o", "remount,rw", cache], check=True)
            for seed in range(2, 12):  # The default cap leaves half of the disk.
                ask(llm, seed)
                assert shutil.disk_usage(cache).free > 400_000
            (cache / "other").write_bytes(bytes(shutil.disk_usage(cache).free))
            assert ask(llm)[0] == expected
    finally:
        subprocess.run(["umount", cache], check=True)


@full
def test_sigkill_during_a_write(tmp_path, cache):
    def die_in_the_fourth(runner):
        from hw_plugin.features.prompt_cache import entry

        whole, count = entry.write, iter(range(3, -1, -1))

        def write(descriptor, path, content):
            whole(descriptor, path, content if (left := next(count)) else content[:100])
            if not left:
                os.kill(os.getpid(), signal.SIGKILL)

        entry.write = write

    folder = families.save("llama", tmp_path / "model")
    with start(folder) as llm:
        expected, _ = ask(llm)
        shutil.rmtree(cache)
        on_runner(llm, die_in_the_fourth)
        engine = psutil.Process(on_runner(llm, lambda _: os.getpid()))
        assert llm.reset_prefix_cache()
        with contextlib.suppress(EngineDeadError):
            llm.generate({"prompt_token_ids": tokens(0)}, scored(1))
        http.eventually(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
    assert len([*cache.glob("*/*.tmp")]) == 4
    with start(folder) as llm:
        assert [ask(llm), ask(llm)] == [(expected, 0), (expected, 288)]


def slow_down_writes(runner):
    from hw_plugin.features.prompt_cache import entry

    whole = entry.write
    entry.write = lambda *arguments: (time.sleep(0.1), whole(*arguments))


@full
def test_sleeping_and_stopping_finish_the_writes(tmp_path, cache):
    folder = families.save("llama", tmp_path / "model")
    with start(folder, enable_sleep_mode=True) as llm:
        on_runner(llm, slow_down_writes)
        llm.generate({"prompt_token_ids": tokens(0)}, scored(1))
        llm.sleep()
        assert len(entries(cache)) == 9
        llm.wake_up()
        restored = ask(llm)
        shutil.rmtree(cache)
        assert restored == (ask(llm)[0], 288)
        llm.generate({"prompt_token_ids": tokens(1)}, scored(1))
    assert len(entries(cache)) == 10 + 9


@full
def test_blocks_that_are_reused_before_they_are_written(tmp_path, cache):
    with start(families.save("llama", tmp_path / "model"), num_gpu_blocks_override=15) as llm:
        on_runner(llm, slow_down_writes)
        prompts = [{"prompt_token_ids": tokens(seed)} for seed in range(3)]
        expected = [bits(llm.generate(prompt, scored(40))[0]) for prompt in prompts]
        assert [ask(llm, seed) for seed in range(3)] == [(each, 288) for each in expected]


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=full)])
def test_the_kv_of_a_failed_step_is_not_kept(tmp_path, cache, stages):
    def plant(runner):
        def fail(_, args, kwargs, result):
            containment.fail_if(runner.rank_fails and len(kwargs["positions"]) > 200)

        runner.rank_fails = runner.is_first_pp_rank
        runner.model.register_forward_hook(fail, with_kwargs=True)

    with start(families.save("llama", tmp_path / "model"), pipeline_parallel_size=stages) as llm:
        on_runner(llm, plant)
        (output,) = llm.generate({"prompt_token_ids": tokens(0)}, scored(4))
        assert output.outputs[0].finish_reason == "error"
        on_runner(llm, lambda runner: setattr(runner, "rank_fails", False))
        expected, cached = ask(llm)
        assert cached == 0
        assert ask(llm) == (expected, 288)


def test_nothing_is_shared_that_has_other_bits(tmp_path, cache, monkeypatch):
    folder = families.save("llama", tmp_path / "model")
    other = families.save("llama", tmp_path / "other", initializer_range=0.2)
    with start(folder) as llm:
        first, _ = ask(llm)
        assert [ask(llm, cache_salt=salt)[1] for salt in "aba"] == [0, 0, 288]
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
        second, cached = ask(llm)
        assert (second != first, cached, ask(llm)) == (True, 0, (second, 288))
        # A reload that the scheduler does not hear of.
        llm.collective_rpc(lambda worker: worker.reload_weights(weights_path=str(folder)))
        assert ask(llm)[0] == first
    for options in ({"dtype": "float16"}, {"kv_cache_dtype": "fp8"}, {"quantization": "hw_int8"}):
        with start(folder, **options) as llm:
            assert ask(llm)[1] == 0
    shutil.copy(other / "model.safetensors", folder)
    with start(folder) as llm:
        assert ask(llm)[0] == second
    monkeypatch.setenv("HW_PLUGIN_ISA", "portable")
    before = len(entries(cache))
    with serve(folder) as server:
        assert complete(server)[1] == 0
    assert len(entries(cache)) > before


def test_a_configuration_from_elsewhere_has_entries_of_its_own(tmp_path, cache):
    folder = families.save("llama", tmp_path / "model")
    rope = {"rope_type": "default", "rope_theta": 123.0}
    other = families.save("llama", tmp_path / "other", rope_parameters=rope)
    with start(folder) as llm:
        first, _ = ask(llm)
    with start(folder, hf_config_path=str(other)) as llm:
        second, cached = ask(llm)
        assert (second != first, cached, ask(llm)) == (True, 0, (second, 288))


def test_steps_go_on_while_a_rename_hangs(tmp_path, cache):
    def hold_renames(runner):  # The scheduler is in this process too.
        rename, runner.disk_answers = os.rename, threading.Event()
        runner.renamers = set()

        def held(*paths):
            runner.renamers.add(threading.current_thread())
            if threading.current_thread() is not threading.main_thread():
                runner.disk_answers.wait()
            rename(*paths)

        os.rename = held

    def answer(llm):
        return bits(llm.generate({"prompt_token_ids": tokens(0)}, scored(40))[0])

    with start(families.save("llama", tmp_path / "model")) as llm:
        on_runner(llm, hold_renames)
        expected = answer(llm)
        http.eventually(lambda: on_runner(llm, lambda runner: len(runner.renamers)))
        assert (answer(llm), entries(cache)) == (expected, [])
        on_runner(llm, lambda runner: runner.disk_answers.set())
        assert ask(llm) == (expected, 288)


def test_an_adapter_is_known_by_its_files(tmp_path, cache):
    folder = families.save("llama", tmp_path / "model")
    _, (_, one, two) = lora.save_adapters(folder, tmp_path, lora.ADAPTERS[:2])
    with start(folder, **lora.LORA) as llm:
        found = [ask(llm, adapter=each) for each in (None, one, two, one)]
        assert [cached for _, cached in found] == [0, 0, 0, 288]
        assert found[3][0] == found[1][0]
    shutil.copytree(two.lora_path, one.lora_path, dirs_exist_ok=True)
    with start(folder, **lora.LORA) as llm:
        assert ask(llm, adapter=LoRARequest(one.lora_name, 1, one.lora_path)) == (found[2][0], 0)


@full
def test_two_engines_share_a_folder_and_a_cap(tmp_path, cache, monkeypatch):
    folder = families.save("llama", tmp_path / "model")
    monkeypatch.setenv("HW_PLUGIN_PROMPT_CACHE_GIB", str(CAP := 2**-11))
    with start(folder) as one, start(folder) as two:
        expected, _ = ask(one)
        for seed in range(1, 12):
            ask(two, seed)
            assert ask(two) == (expected, 288)
            assert sum(map(os.path.getsize, entries(cache))) <= CAP * 2**30
        assert ask(one, seed=1)[1] == 0


def test_a_hybrids_next_turn_computes_only_what_is_new(tmp_path):
    folder = families.save("qwen3_5_text", tmp_path, linear_value_head_dim=128)
    with start(folder, "qwen3_5_text") as llm:
        assert on_runner(llm, lambda runner: runner.cache_config.block_size) > 64
        prompt, turns = [], []
        for turn in range(5):
            before, prompt = len(prompt), prompt + tokens(turn, 57)
            (output,) = llm.generate({"prompt_token_ids": prompt}, scored(9))
            assert output.num_cached_tokens > before - 9 - 33
            turns.append((prompt, bits(output)))
            prompt = [*prompt, *output.outputs[0].token_ids]
        for prompt, expected in turns:
            assert llm.reset_prefix_cache()
            assert bits(llm.generate({"prompt_token_ids": prompt}, scored(9))[0]) == expected


def offloading(**options):
    name = "OffloadingConnector"
    transfer = KVTransferConfig(
        kv_connector=name, kv_role="kv_both", kv_connector_extra_config=options
    )
    return {"kv_transfer_config": transfer}


def config_of(folder, **options):
    tiny.import_architecture(folder)
    return EngineArgs(str(folder), **tiny.OPTIONS | options).create_engine_config()


@full
def test_vllms_own_flags(tmp_path):
    folder, disk = families.save("llama", tmp_path / "model"), str(tmp_path / "disk")
    with start(
        folder, **offloading(spec_name="FSOffloadingSpec", root_dir=disk, block_size=64)
    ) as llm:
        expected, _ = ask(llm)
        blocks = on_runner(llm, lambda runner: runner.kv_cache_config.num_blocks)
    tiers = {"cpu_bytes_to_use": 1 << 24, "secondary_tiers": [{"type": "fs", "root_dir": disk}]}
    with start(folder, **offloading(spec_name="TieringOffloadingSpec", **tiers)) as llm:
        assert ask(llm) == (expected, 288)
    with start(folder, kv_offloading_size=2**-6) as llm:
        assert on_runner(llm, lambda runner: runner.kv_cache_config.num_blocks) >= 2 * blocks
        assert "offloading" in on_runner(llm, lambda runner: kv_cache.origin(runner.vllm_config))


def test_refusals(tmp_path, cache, monkeypatch):
    folder = tiny.save(tmp_path / "model", "llama")
    nixl = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    for options, message in (
        ({"kv_transfer_config": nixl}, "beside NixlConnector"),
        (offloading(spec_name="FSOffloadingSpec"), "no root_dir"),
        (offloading(spec_name="Mine"), "spec Mine"),
        (offloading(secondary_tiers=[{"type": "obj"}]), "any tier but one folder"),
        (offloading(root_dir=str(folder / "config.json")), "which is a file"),
    ):
        with pytest.raises((Refusal, ValueError), match=message):
            config_of(folder, **options)
    assert config_of(folder, enable_prefix_caching=False).kv_transfer_config is None
    monkeypatch.setenv("HW_PLUGIN_HIJACK_PROMPT_CACHE", "off")
    with pytest.raises((Refusal, ValueError), match="without the hijack prompt_cache"):
        config_of(folder)
