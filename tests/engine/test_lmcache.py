"""LMCache under real engines, with vLLM's own prefix cache off."""

import contextlib
import json
import random
import shutil
import subprocess

import pytest
import redis
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.utils.network_utils import get_open_port

from hw_plugin.features.lmcache import load_save
from hw_plugin.features.lmcache.keys import TaggedKeys
from tests.engine import parity, test_lora, tiny
from tests.engine.http import assert_scores, eventually, metric, post
from tests.engine.parity import SMOL, assert_parity, scored
from tests.engine.servers import launch

HITS = "vllm:external_prefix_cache_hits"
rng = random.Random(0)
full = pytest.mark.full


def transfer(**options):
    options = {"chunk_size": 32, "max_local_cpu_size": 0.1} | options
    extra = {f"lmcache.{name}": value for name, value in options.items()}
    return {
        "kv_connector": "LMCacheConnectorV1",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


def start(folder, lmcache, family="qwen2", **options):
    fixed = {"enable_prefix_caching": False, "disable_log_stats": False}
    model = tiny.save(folder / "model", family)
    return tiny.start(model, kv_transfer_config=transfer(**lmcache), **fixed | options)


def new_prompt(length):
    return rng.choices(range(3, 250), k=length)


def restored(llm, *prompts, tokens=6, **more):
    """How many tokens vLLM's metrics say came from LMCache. The answers must reach parity."""

    def hits():
        return sum(m.value for m in llm.get_metrics() if m.name == HITS)

    before, prompts = hits(), [{"prompt_token_ids": prompt, **more} for prompt in prompts]
    assert_parity(llm, llm.generate(prompts, scored(tokens), use_tqdm=False))
    return hits() - before


def on_disk(folder):
    return {"local_cpu": False, "local_disk": f"file://{folder}/disk/", "max_local_disk_size": 1}


@pytest.mark.parametrize(
    ("layerwise", "disk", "options"),
    [
        (False, False, {}),
        (True, True, {}),
        pytest.param(False, True, {}, marks=full),
        pytest.param(True, False, {"enforce_eager": True}, marks=full),
        pytest.param(False, True, {"tensor_parallel_size": 2}, marks=full),
        pytest.param(
            True,
            False,
            {"tensor_parallel_size": 2, "enable_dbo": True, "dbo_prefill_token_threshold": 2},
            marks=full,
        ),
    ],
    ids=["paged", "layerwise-disk", "paged-disk", "layerwise-eager", "tp-disk", "tp-overlap"],
)
def test_a_repeated_prompt_is_restored(tmp_path, layerwise, disk, options):
    lmcache = {"use_layerwise": layerwise} | (on_disk(tmp_path) if disk else {})
    with start(tmp_path, lmcache, **options) as llm:
        # Over several steps, of exactly two chunks, and of less than one.
        long, exact, short = map(new_prompt, (140, 64, 20))
        assert restored(llm, long, exact, short) == 0
        eventually(lambda: restored(llm, long, exact, short) == 128 + 63, 20)
        assert restored(llm, long[:70] + new_prompt(30), new_prompt(40)) == 64
        for options in ({"disagg_spec": {}}, {"lmcache.tag.a": []}):
            with pytest.raises(VLLMValidationError, match=next(iter(options))):
                llm.generate(
                    {"prompt_token_ids": long}, scored(extra_args={"kv_transfer_params": options})
                )
        if disk:
            check_that_lost_files_cost_only_time(llm, tmp_path / "disk")


def check_that_lost_files_cost_only_time(llm, folder):
    def change_a_byte(file):
        data = bytearray(file.read_bytes())
        data[3] ^= 0x40  # In the exponent of its first number.
        file.write_bytes(data)

    for damage in (change_a_byte, lambda file: file.unlink(), lambda file: file.write_bytes(b"")):
        before, prompt = {*folder.iterdir()}, new_prompt(150)
        restored(llm, prompt[:70])
        eventually(lambda: restored(llm, prompt[:70]) == 64, 20)  # noqa: B023
        damage(file := max({*folder.iterdir()} - before))  # One chunk of one layer of one rank.
        damaged = file.exists() and file.read_bytes()
        # The second would show anything that the first had computed on the gap, and stored.
        for _ in range(2):
            restored(llm, prompt, new_prompt(9))
        if damaged:
            assert not file.exists() or file.read_bytes() != damaged


def tag_keys(worker, tagged):
    """Without tags, a worker stores as an LMCache without our plugin would."""
    database = load_save.running_adapter().lmcache_engine.token_database
    vars(database).pop("_make_key_by_hash", None)
    if not tagged:
        database._make_key_by_hash = super(TaggedKeys, database)._make_key_by_hash


@pytest.mark.parametrize("layerwise", [False, pytest.param(True, marks=full)])
def test_entries_keep_to_their_tenant_and_their_weights(tmp_path, layerwise):
    old, new, secret = (new_prompt(70) for _ in range(3))
    with start(tmp_path, {"use_layerwise": layerwise}) as llm:
        llm.collective_rpc(tag_keys, args=(False,))
        restored(llm, old)
        llm.collective_rpc(tag_keys, args=(True,))
        assert [restored(llm, prompt) for prompt in (old, new, new)] == [0, 0, 64]
        salts = ["a", "a", "b/@%", None]
        assert [restored(llm, secret, cache_salt=salt) for salt in salts] == [0, 64, 0, 0]
        assert restored(llm, old, new, cache_salt="a") == 0
        # The same folder, so that the model's name is the same.
        tiny.save(tmp_path / "model", "qwen2", initializer_range=0.2)
        parity._reference.cache_clear()
        llm.collective_rpc("reload_weights")
        assert [restored(llm, old, new) for _ in range(2)] == [0, 128]


def test_longrope_is_tagged_by_the_frequencies_that_it_has_loaded(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 80} | factors
    model, tags = tiny.save(tmp_path, "llama", rope_parameters=rope), set()
    options = {"kv_transfer_config": transfer(), "num_gpu_blocks_override": 3, "block_size": 32}
    # The second has the long ones, and only then is shortened to fit its cache.
    for length in (64, -1):
        with tiny.start(model, max_model_len=length, **options) as llm:
            assert parity.on_runner(llm, lambda runner: runner.model_config.max_model_len) == 64
            tags.add(parity.on_runner(llm, weights_tag))
    assert len(tags) == 2


def weights_tag(runner):
    return load_save.running_adapter().lmcache_engine.token_database.weights_tag


@full
def test_a_model_whose_layers_all_slide(tmp_path):
    with start(
        tmp_path, {"chunk_size": 16}, "mistral", block_size=8, enable_prefix_caching=True
    ) as llm:
        prompt = {"prompt_token_ids": new_prompt(140)}
        unsaved = {"kv_transfer_params": {"lmcache.skip_save": True}}
        llm.generate(prompt, scored(1, extra_args=unsaved))
        # A hit in vLLM's own cache, which needs only the last window's blocks, and is then stored.
        llm.generate(prompt, scored(1))
        assert llm.reset_prefix_cache()
        assert restored(llm, prompt["prompt_token_ids"][:40]) == 32


@full
def test_a_prompt_too_large_to_read_back_is_recomputed(tmp_path, capfd):
    room = {"use_layerwise": True, "max_local_cpu_size": 50_000 / 2**30}
    with start(tmp_path, on_disk(tmp_path) | room) as llm:
        prompt = new_prompt(140)
        for _ in range(4):
            restored(llm, prompt)
    assert "LMCache has lost KV" in "".join(capfd.readouterr())


@full
def test_a_preempted_request_is_restored_past_its_prompt(tmp_path):
    options = {"num_gpu_blocks_override": 8, "enable_prefix_caching": True}
    with start(tmp_path, {"save_decode_cache": True, "save_unfull_chunk": True}, **options) as llm:
        for _ in range(2):
            restored(llm, *map(new_prompt, (20, 30, 40)), tokens=100)
        assert sum(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions") > 0


@pytest.mark.parametrize(
    ("lmcache", "options", "message"),
    [
        ({"enable_blending": True}, {}, "enable_blending is not supported on cpu"),
        ({}, {"pipeline_parallel_size": 2}, "LMCache with pipeline parallelism"),
    ],
)
def test_refusals_come_before_the_engine(tmp_path, lmcache, options, message):
    with pytest.raises(Exception, match=message), start(tmp_path, lmcache, **options):
        pass


@full
@pytest.mark.parametrize("layerwise", [False, True])
def test_servers_share_through_redis(layerwise):
    port = get_open_port()
    config = transfer(
        local_cpu=False, remote_url=f"redis://127.0.0.1:{port}", use_layerwise=layerwise
    )

    def serve():
        options = "--no-enable-prefix-caching", "--kv-transfer-config", json.dumps(config)
        return launch(SMOL, *options, env={"VLLM_CPU_KVCACHE_SPACE": "1"})

    def hits(server, prompt):
        fixed = {"temperature": 0, "logprobs": 0, "return_token_ids": True, "max_tokens": 16}
        before, reply = (
            metric(server.url, f"{HITS}_total"),
            post(server.url, prompt=prompt, **fixed),
        )
        assert reply.ok, reply.text
        assert_scores(*reply.json()["choices"])
        return metric(server.url, f"{HITS}_total") - before

    with contextlib.ExitStack() as stack:
        backend = subprocess.Popen(
            ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        )
        stack.callback(lambda: (backend.kill(), backend.wait()))
        prompt, second = "The sea is wide and the sky is high. " * 14, stack.enter_context(serve())
        stack.callback(lambda: print(second.log.read_text()[-6000:]))
        with serve() as first:
            first.wait_until_healthy()
            assert hits(first, prompt) == 0
            eventually(lambda: redis.Redis("127.0.0.1", port).dbsize() >= (120 if layerwise else 4))
        second.wait_until_healthy()
        assert hits(second, prompt) == 128
        with serve() as restarted:
            restarted.wait_until_healthy()
            assert hits(restarted, prompt) == 128
        backend.kill()
        backend.wait()
        for text in (prompt, f"Again. {prompt}", prompt):
            assert hits(second, text) == 0


def test_each_adapter_has_entries_of_its_own(tmp_path):
    prompt = {"prompt_token_ids": new_prompt(100)}
    with start(tmp_path, {}, **test_lora.LORA) as llm:
        references, adapters = test_lora.save_adapters(tmp_path / "model", tmp_path)

        def hits_of(adapter, reference):
            before = sum(m.value for m in llm.get_metrics() if m.name == HITS)
            (output,) = llm.generate(prompt, scored(6), lora_request=adapter, use_tqdm=False)
            test_lora.assert_matches(reference, output)
            return sum(m.value for m in llm.get_metrics() if m.name == HITS) - before

        for expected in (0, 96):
            assert [hits_of(adapters[i], references[i]) for i in (0, 1, 3)] == [expected] * 3
        # The same files under another name, and then other files under the first name.
        shutil.copytree(tmp_path / "1", tmp_path / "copy")
        assert hits_of(LoRARequest("copy", 8, str(tmp_path / "copy")), references[1]) == 96
        shutil.copytree(tmp_path / "3", tmp_path / "1", dirs_exist_ok=True)
        again = LoRARequest("1", 1, str(tmp_path / "1"), load_inplace=True)
        assert hits_of(again, references[3]) == 96
        # As a server does it: loaded first, and the files change before the first request.
        early = LoRARequest("early", 9, str(tmp_path / "copy"))
        llm.llm_engine.add_lora(early)
        shutil.copytree(tmp_path / "3", tmp_path / "copy", dirs_exist_ok=True)
        assert hits_of(early, references[1]) == 0
        llm.llm_engine.add_lora(LoRARequest("early", 9, early.lora_path, load_inplace=True))
        assert hits_of(early, references[3]) == 96
