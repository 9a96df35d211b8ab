import os
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from hw_plugin.worker import prompt_logprobs
from tests.engine import tiny
from tests.engine.parity import (
    LARGE,
    SMOL,
    assert_parity,
    check_texts,
    engine,
    graph_breaks,
    graph_steps,
    on_runner,
    random_prompts,
    scored,
)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (SMOL, {"dtype": "float32"}),
        pytest.param(SMOL, {"dtype": "float16", "enforce_eager": True}, marks=pytest.mark.full),
        ("openai-community/gpt2", {}),
        pytest.param(
            "openai-community/gpt2", {"kv_cache_dtype": "float16"}, marks=pytest.mark.full
        ),
        pytest.param(LARGE, {}, marks=pytest.mark.full),
    ],
    ids=["135M-float32", "135M-float16-eager", "gpt2", "gpt2-float16-cache", "1.7B"],
)
def test_real_models(model, options):
    with engine(model, max_model_len=512, **options) as llm:
        check_texts(llm)
        if not options.get("enforce_eager"):
            assert graph_breaks(llm) == []


@pytest.mark.full
@pytest.mark.parametrize("cache", ["auto", "int8_per_token_head"])
def test_a_real_model_at_8000_tokens(cache):
    with engine(SMOL, kv_cache_dtype=cache) as llm:
        tokens = llm.get_tokenizer().encode("\n".join(topics.values())[:60000])[:8000]
        assert len(tokens) == 8000
        params = scored(100, temperature=1, seed=0)
        assert_parity(llm, llm.generate({"prompt_token_ids": tokens}, params, use_tqdm=False))


@pytest.mark.full
def test_hiding_the_gpus_does_not_leave_triton_on():
    program = "from vllm.triton_utils import HAS_TRITON; print(f'{HAS_TRITON=}')"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert b"HAS_TRITON=False" in subprocess.check_output([sys.executable, "-c", program], env=env)


@pytest.mark.full
def test_with_every_hijack_off():
    command = [sys.executable, "-m", "tests.engine.parity", SMOL]
    env = os.environ | {"HW_PLUGIN_HIJACKS": "off"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "block_tables applied: False" in done.stdout


@pytest.mark.parametrize(
    "family",
    ["gemma2", *(pytest.param(x, marks=pytest.mark.full) for x in ("bloom", "gpt_neox", "cohere"))],
)
def test_steps_of_every_shape(family, tmp_path):
    """Prompts in chunks beside decodes, requests joining and leaving, up to the full length."""
    lengths = [1, 31, 32, 33, 100, 5, 64, 7, 2, 90, tiny.LENGTH - 1, 17]
    counts = [40, 3, 33, 9, tiny.LENGTH - 100, 1, 2, 70, 5, 6, 1, 20]
    params = [scored(n, prompt_logprobs=0, temperature=1, seed=n) for n in counts]
    with tiny.start(tiny.save(tmp_path, family)) as llm:
        before = graph_steps(llm)
        assert_parity(llm, llm.generate(random_prompts(lengths), params, use_tqdm=False))
        assert graph_steps(llm)["eager"] == before["eager"]


def test_a_long_prompt_is_scored_a_few_rows_at_a_time(tmp_path):
    def watch(runner):
        head, runner.rows = runner.model.compute_logits, []
        runner.model.compute_logits = lambda x: runner.rows.append(len(x)) or head(x)

    options = {"max_num_batched_tokens": 256}
    with tiny.start(tiny.save(tmp_path, "llama"), **options) as llm:
        on_runner(llm, watch)
        params = scored(2, prompt_logprobs=2)
        assert_parity(llm, llm.generate(random_prompts([150, 65]), params, use_tqdm=False))
        assert on_runner(llm, lambda runner: max(runner.rows)) == prompt_logprobs.ROWS


def test_the_portable_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("HW_PLUGIN_ISA", " Portable")
    monkeypatch.setenv("HW_PLUGIN_THREADS", "3")
    with tiny.start(tiny.save(tmp_path, "llama"), dtype="bfloat16", block_size=8) as llm:
        assert_parity(llm, llm.generate(random_prompts([50, 3]), scored(), use_tqdm=False))


def test_after_preemption(tmp_path):
    options = {"num_gpu_blocks_override": 8, "disable_log_stats": False}
    with tiny.start(tiny.save(tmp_path, "llama"), **options) as llm:
        params = scored(100, temperature=1, seed=3)
        prompts = random_prompts([20, 25, 30, 9])
        together = llm.generate(prompts, params, use_tqdm=False)
        metrics = {metric.name: metric for metric in llm.get_metrics()}
        assert metrics["vllm:num_preemptions"].value > 0
        assert_parity(llm, together)
        alone = llm.generate(prompts[-1], params, use_tqdm=False)
        assert alone[0].outputs[0].token_ids == together[-1].outputs[0].token_ids
