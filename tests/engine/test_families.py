"""Every family of families.py: right, replayed with no break, and the same to the bit in any batch."""

import random

import pytest
from vllm import ModelRegistry
from vllm.transformers_utils.config import get_config
from vllm.v1.core.sched.scheduler import Scheduler

from hw_plugin.native import library
from hw_plugin.quantization import ONLINE
from tests.engine import tiny, tiny_media
from tests.engine.families import FAMILIES
from tests.engine.parity import assert_parity, bits, graph_steps, on_runner, scored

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
    # A prompt that is scored takes nothing from the prefix cache, so only some are.
    params = [
        scored(count, temperature=1, seed=count, logprobs=2, prompt_logprobs=None if n % 3 else 0)
        for n, count in enumerate((30, 9, 20, 3, 12, 1))
    ]
    return list(zip(prompts, params, strict=True))


def run(llm, requests):
    return llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)


def start(name, folder, **options):
    # vLLM would spend longer than the test on importing the class in a process of its own.
    architecture = get_config(folder, False).architectures[0]
    if lazy := ModelRegistry.models.get(architecture):
        ModelRegistry.register_model(architecture, lazy.load_model_cls())
    if FAMILIES[name].kind == "vision":
        options |= {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"video": 0, "audio": 0}}
    return tiny.start(folder, **OPTIONS | options)


def save(name, folder, **changes):
    make = tiny_media.vision_family if FAMILIES[name].kind == "vision" else tiny.save
    return make(folder, name, max_position_embeddings=LENGTH, **changes)


def check(llm, name, dequantized=None):
    requests, alone = requests_for(name), []
    for request in requests:
        alone += run(llm, [request])
        assert llm.reset_prefix_cache()
    assert_parity(llm, alone, dequantized, [prompt for prompt, _ in requests])
    assert on_runner(llm, lambda runner: [b for g in runner.graphs.all() for b in g.breaks]) == []
    assert graph_steps(llm)["eager"] == 1  # The warm-up.
    expected = [*map(bits, alone)]
    for threads in (3, 1):
        llm.collective_rpc(lambda _, threads=threads: library.configure(threads=threads))
        crowd = run(llm, requests)
        assert [*map(bits, crowd)] == expected
    assert any(output.num_cached_tokens for output in crowd)
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert metrics["vllm:num_preemptions"].value > 0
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
    with start(name, save(name, tmp_path), dtype=dtype) as llm:
        check(llm, name)
