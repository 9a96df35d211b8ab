"""The 8-bit KV cache, in an engine."""

import random

import pytest
from vllm.config import KVTransferConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.utils.network_utils import get_open_port

from hw_plugin.config.model import EIGHT_BITS
from tests.engine import test_families as families
from tests.engine import test_lmcache as lmcache
from tests.engine import test_speculation as speculation
from tests.engine import tiny
from tests.engine.http import eventually
from tests.engine.parity import assert_parity, bits, engine, on_runner, random_prompts, scored

full = pytest.mark.full


def kv_item_sizes(runner):
    layers = runner.compilation_config.static_forward_context.values()
    return {
        layer.kv_cache.itemsize for layer in layers if isinstance(layer, Attention | MLAAttention)
    }


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("llama", "fp8"),
        ("deepseek_v3", "fp8"),
        ("glm_moe_dsa", "fp8"),
        *(
            pytest.param(*case, marks=full)
            for case in zip(
                ("gpt_oss", "gemma4_text", "qwen3_5_text", "gemma3", "llama4_text"),
                EIGHT_BITS,
                strict=True,
            )
        ),
    ],
)
def test_a_family(tmp_path, name, dtype):
    folder = families.save(name, tmp_path)
    families.rewrite(folder, families.weaken_experts)
    with families.start(name, folder, kv_cache_dtype=dtype) as llm:
        assert on_runner(llm, kv_item_sizes) == {1}
        families.check(llm, name, folder)


@pytest.mark.parametrize("bias", [200, pytest.param(50, marks=full), pytest.param(0, marks=full)])
def test_keys_with_channels_as_large_as_qwen2s(tmp_path, bias):
    rng = random.Random(0)

    def add_biases(name, weight):
        for head in weight.view(-1, 128) if name.endswith("k_proj.bias") else ():
            head[rng.sample(range(128), 3)] = bias
        return weight

    tiny.save(tmp_path, "qwen2", head_dim=128)
    families.rewrite(tmp_path, add_biases)
    options = {"dtype": "float32", "kv_cache_dtype": "int8_per_token_head"}
    with engine(tmp_path, skip_tokenizer_init=True, **options) as llm:
        outputs = llm.generate(random_prompts([130, 90]), scored(20, prompt_logprobs=0))
        assert assert_parity(llm, outputs, dequantized=tmp_path) < 0.03


@full
def test_with_a_draft_model(tmp_path):
    folder = families.save("llama", tmp_path)
    speculation.check("llama", folder, speculation.by_model(folder), kv_cache_dtype="fp8")


@full
@pytest.mark.parametrize("layerwise", [False, True])
def test_lmcache_restores_the_same_bits(tmp_path, layerwise):
    options = {"use_layerwise": layerwise} | lmcache.on_disk(tmp_path)
    prompt = {"prompt_token_ids": lmcache.new_prompt(140)}
    with lmcache.start(tmp_path, options, kv_cache_dtype="int8_per_token_head") as llm:
        expected = bits(families.run(llm, [(prompt, scored(6))])[0])

        def is_restored():
            assert bits(families.run(llm, [(prompt, scored(6))])[0]) == expected
            return families.counter(llm, lmcache.HITS) >= 128

        eventually(is_restored, 20)


@full
def test_nixl_moves_the_same_bits(tmp_path, monkeypatch):
    folder, prompt = families.save("llama", tmp_path), families.requests_for("llama")[3][0]

    def instance():
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(get_open_port()))
        transfer = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
        return families.start("llama", folder, kv_transfer_config=transfer, kv_cache_dtype="fp8")

    with instance() as prefiller, instance() as decoder:
        hand_over = {"kv_transfer_params": {"do_remote_decode": True}}
        (first,) = families.run(prefiller, [(prompt, scored(1, extra_args=hand_over))])
        received = {"kv_transfer_params": first.kv_transfer_params}
        (moved,) = families.run(decoder, [(prompt, scored(extra_args=received))])
        assert families.counter(decoder, lmcache.HITS) >= len(moved.prompt_token_ids) - 1
        assert bits(moved) == bits(families.run(prefiller, [(prompt, scored())])[0])
