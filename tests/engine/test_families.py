"""Every row of families.py: right, replayed with no break, and bit-identical in any batch."""

import random
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file
from vllm.config import KVTransferConfig
from vllm.utils.network_utils import get_open_port
from vllm.v1.core.sched.scheduler import Scheduler

from hw_plugin.formats import ONLINE
from hw_plugin.layers.linear import PackedWeight
from hw_plugin.native import library
from tests.engine import test_quantization as quantization
from tests.engine import tiny, tiny_media
from tests.engine.families import FAMILIES
from tests.engine.parity import (
    assert_parity,
    bits,
    graph_breaks,
    graph_steps,
    on_runner,
    scored,
    tower_blocks,
    tower_calls,
)

LENGTH = 400
OPTIONS = {
    "max_model_len": LENGTH,
    "max_num_batched_tokens": LENGTH,
    "kv_cache_memory_bytes": 1 << 24,
    "enable_prefix_caching": True,
    "disable_log_stats": False,
    "scheduler_cls": "tests.engine.test_families.Crowding",
}


class Crowding(Scheduler):
    """vLLM's scheduler, short of time and of memory whenever a request is not alone."""

    rng, steps = random.Random(0), 0

    def schedule(self, *args, **kwargs):
        crowded = len(self.requests) > 1
        self.max_num_scheduled_tokens = self.rng.randint(41, 99) if crowded else LENGTH
        self.steps += 1
        if len(self.running) > 1 and self.steps % 7 == 0:
            self._preempt_request(self.running.pop(self.rng.randrange(len(self.running))), 0.0)
        return super().schedule(*args, **kwargs)


def requests_for(name):
    rng = random.Random(0)

    def text(count):
        return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz ", k=count))

    shared, prompts = text(200), []
    for start, more in ((0, 1), (200, 5), (0, 40), (70, 130), (200, 33), (0, 9)):
        prompt = shared[:start] + text(more)
        if FAMILIES[name].kind != "vision":
            prompts.append({"prompt_token_ids": [*prompt.encode()]})
        elif more in (1, 130):
            prompts.append({"prompt": prompt})
        else:
            prompts.append(tiny_media.with_image(name, prompt, start or more))
    # transformers takes an image's token in an answer for one more image.
    drawn = {"temperature": 1, "logprobs": 2, "allowed_token_ids": [*range(250)]}
    # A prompt that is scored takes nothing from the prefix cache, so only some are.
    params = [
        scored(count, seed=count, prompt_logprobs=None if n % 3 else 0, **drawn)
        for n, count in enumerate((30, 9, 20, 3, 12, 1))
    ]
    return list(zip(prompts, params, strict=True))


def run(llm, requests):
    return llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)


def start(name, folder, **options):
    if FAMILIES[name].kind == "vision":
        options |= {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"video": 0, "audio": 0}}
    return tiny.start(folder, **OPTIONS | options)


def save(name, folder, **changes):
    make = tiny_media.vision_family if FAMILIES[name].kind == "vision" else tiny.save
    return make(folder, name, max_position_embeddings=LENGTH, **changes)


def rewrite(folder, change):
    file = folder / "model.safetensors"
    save_file({name: change(name, weight) for name, weight in load_file(file).items()}, file)


def weaken_experts(name, weight):
    """Rounding tips a router's near-ties, in any engine, and here one expert is half of a layer.

    In a real model it is a small part. The float32 test keeps the experts whole.
    """
    # Gemma 4 normalizes the experts' sum, which would undo it, so that norm is weakened too.
    outputs = r"\.experts\..*(down|w2)|moe.output_linear|post_feedforward_layernorm_2"
    return weight / 4 if re.search(outputs, name) else weight


def counter(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == name)


def check(llm, name, dequantized=None):
    requests, alone = requests_for(name), []
    for request in requests:
        alone += run(llm, [request])
        assert llm.reset_prefix_cache()
        llm.llm_engine.reset_encoder_cache()
    assert_parity(llm, alone, dequantized, [prompt for prompt, _ in requests])
    assert graph_breaks(llm) == []
    assert graph_steps(llm)["eager"] == 1  # The warm-up.
    expected = [*map(bits, alone)]
    for threads in (3, 64, 1):
        llm.collective_rpc(lambda _, threads=threads: library.configure(threads=threads))
        crowd = run(llm, requests)
        assert [*map(bits, crowd)] == expected
    if FAMILIES[name].kind == "vision":
        assert tower_calls(llm)["replayed"]
        breaks = on_runner(llm, lambda r: {b for g in tower_blocks(r).all() for b in g.slow_breaks})
        assert len(breaks) == (name == "gemma4")  # Its attention has a mask, and runs on torch.
    assert any(output.num_cached_tokens for output in crowd)
    assert counter(llm, "vllm:num_preemptions") > 0
    on_runner(llm, lambda runner: runner.graphs.clear())
    assert [*map(bits, run(llm, requests[3:]))] == expected[3:]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(
            name,
            dtype,
            marks=() if family.stands_for_kind and dtype == "float32" else pytest.mark.full,
        )
        for name, family in FAMILIES.items()
        for dtype in ("float32", "bfloat16")
    ],
)
def test_a_family(tmp_path, name, dtype):
    folder = save(name, tmp_path)
    if dtype == "bfloat16":
        rewrite(folder, weaken_experts)
    with start(name, folder, dtype=dtype) as llm:
        check(llm, name)


KINDS = [name for name, family in FAMILIES.items() if family.stands_for_kind]


@pytest.mark.full
@pytest.mark.parametrize("name", KINDS)
def test_on_two_ranks(tmp_path, name):
    with start(name, save(name, tmp_path), tensor_parallel_size=2) as llm:
        check(llm, name)


def formats_in_use(runner):
    weights = [w for w in runner.model.parameters() if isinstance(w, PackedWeight)]
    return {part.packed.format.name for weight in weights for part in weight.parts}


def rounded(folder, method):
    """Returns a copy of a checkpoint, with the floats that quantizing rounds its weights to."""
    out = quantization.quantize(folder, folder.with_name("saved"), method)
    weights = quantization.rounded_weights(out, folder, method)
    plain = shutil.copytree(folder, folder.with_name("plain"))
    save_file(weights, plain / "model.safetensors")
    return plain


@pytest.mark.full
@pytest.mark.parametrize("method", ONLINE)
@pytest.mark.parametrize("name", KINDS)
def test_quantized(tmp_path, name, method):
    folder = save(name, tmp_path / "model")
    rewrite(folder, weaken_experts)
    plain = rounded(folder, method)
    with start(name, folder, quantization=method) as llm:
        formats = {format.partition("_")[0] for format in on_runner(llm, formats_in_use)}
        assert f"int{ONLINE[method]}" in formats
        check(llm, name, plain)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("jamba", {"pipeline_parallel_size": 2}),
        ("nemotron_h", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("qwen3_next", {"enable_prefix_caching": False}),
    ],
    ids=["pipeline", "expert-parallel", "no-prefix-cache"],
)
def test_hybrids_with_other_features(tmp_path, name, options):
    requests = requests_for(name)
    with start(name, save(name, tmp_path), **options) as llm:
        assert_parity(llm, run(llm, requests))


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "granitemoehybrid", "lfm2", "jamba", "deepseek_v3", "glm_moe_dsa"]
)
def test_prefill_and_decode_on_two_engines(tmp_path, monkeypatch, name):
    folder, prompt = save(name, tmp_path), requests_for(name)[3][0]

    def instance():
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(get_open_port()))
        transfer = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
        return start(name, folder, kv_transfer_config=transfer)

    with instance() as prefiller, instance() as decoder:
        hand_over = {"kv_transfer_params": {"do_remote_decode": True}}
        (first,) = run(prefiller, [(prompt, scored(1, extra_args=hand_over))])
        received = {"kv_transfer_params": first.kv_transfer_params}
        (moved,) = run(decoder, [(prompt, scored(extra_args=received))])
        hits = counter(decoder, "vllm:external_prefix_cache_hits")
        assert hits >= len(moved.prompt_token_ids) - 1
        assert_parity(decoder, [moved])


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_a_hybrid_takes_new_weights(tmp_path, name):
    second = save(name, tmp_path / "second", initializer_range=0.1)
    with start(name, save(name, tmp_path / "first")) as llm:
        run(llm, requests_for(name)[1:2])  # Fills the prefix cache.
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        outputs = run(llm, requests_for(name))
        llm.model_config.model = str(second)
        assert_parity(llm, outputs)
