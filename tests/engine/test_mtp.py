"""A model's own MTP layer drafts with no flag, from a checkpoint or a GGUF file."""

import pytest
import torch

from hw_plugin.features.speculation.worker import Speculation
from tests.engine import gguf_models, heads, llama_cpp, tiny
from tests.engine import test_families as families
from tests.engine.drafting import ALWAYS, switched
from tests.engine.parity import bits, on_runner, scored

full = pytest.mark.full


def has_a_head(llm):
    return on_runner(llm, lambda runner: runner.find(Speculation).draft_network is not None)


def first_drafts_right(llm):
    """Returns the share of the head's first drafts that the model then drew."""

    def record(runner):
        hooks, runner.drafted = runner.find(Speculation), []
        draft, requests = hooks.draft, runner.req_states

        def recording(proposals, prices):
            for made in draft(proposals, prices):
                place = int(requests.total_len[requests.req_id_to_index[made.name]])
                runner.drafted += [(int(made.name.split("-")[0]), place, *made.tokens[:1])]
                made.cut(0)  # Every token then gets a step, and a draft.
            return proposals

        hooks.draft = recording

    on_runner(llm, record)
    torch.manual_seed(1)
    prompts = heads.sentences(8, 2).tolist()
    asked = [{"prompt_token_ids": own, "cache_salt": str(n)} for n, own in enumerate(prompts)]
    outputs = llm.generate(asked, scored(8), use_tqdm=False)
    texts = {int(o.request_id): [*o.prompt_token_ids, *o.outputs[0].token_ids] for o in outputs}
    drafted = [each for each in on_runner(llm, lambda runner: runner.drafted) if len(each) == 3]
    assert len(drafted) > 30
    return sum(texts[name][place] == token for name, place, token in drafted) / len(drafted)


@full
@pytest.mark.parametrize(
    "name", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "deepseek_v3", "glm4_moe"]
)
def test_a_trained_head_is_nearly_always_right(tmp_path, name):
    folder = heads.save(name, tmp_path / "checkpoint")
    with tiny.start(folder, **ALWAYS) as llm:
        assert first_drafts_right(llm) > 0.9
    files = [tmp_path / "whole.gguf"]
    jobs = [(folder, files[0], "--outtype", "q8_0")]
    if name == "qwen3_5_text":  # The layer in a file of its own, beside the model's.
        (apart := tmp_path / "apart").mkdir()
        files.append(apart / "model.gguf")
        jobs.append((folder, files[1], "--no-mtp"))
        # In a process of its own, since the converter remembers that flag.
        llama_cpp.convert((folder, apart / "mtp-model.gguf", "--mtp"))
    if name == "deepseek_v3":  # llama.cpp's converter drops this family's layer.
        return
    llama_cpp.convert(*jobs)
    for file in files:
        with gguf_models.start(name, file, **ALWAYS) as llm:
            assert first_drafts_right(llm) > 0.9


def test_the_answers_are_the_same_and_a_broken_head_is_left_out(tmp_path):
    name = "qwen3_5_text"
    folder, results = heads.save(name, tmp_path, steps=0), []

    def run(speculation, expects_a_head):
        with switched(speculation), families.start(name, folder, **ALWAYS) as llm:
            assert has_a_head(llm) == expects_a_head
            asked = families.requests_for(name)
            outputs = [*families.run(llm, asked), *families.run(llm, asked)]
            results.append([(bits(output), output.num_cached_tokens) for output in outputs[-1:]])
            results[-1] += map(bits, outputs)

    run(None, False)
    run(True, True)
    families.rewrite(folder, lambda key, x: x[:, :5].clone() if key == "mtp.fc.weight" else x)
    run(True, False)
    assert results[0] == results[1] == results[2]


@full
@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "hw_int8"},
        {"tensor_parallel_size": 2},
        {"enable_lora": True},
        {"enable_sleep_mode": True},
        {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_trained_head_with_other_features(trained, options):
    with tiny.start(trained, **ALWAYS | options) as llm:
        if "enable_sleep_mode" in options:
            llm.sleep()
            llm.wake_up()
            llm.collective_rpc("reload_weights")
        assert first_drafts_right(llm) > 0.9


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return heads.save("qwen3_5_text", tmp_path_factory.mktemp("trained"))


@full
def test_with_images(tmp_path):
    folder, results = families.save("qwen3_5", tmp_path / "model"), []
    heads.add_random_head(folder, tmp_path / "head")
    for speculation in (None, True):
        with switched(speculation), families.start("qwen3_5", folder, **ALWAYS) as llm:
            results.append([*map(bits, families.run(llm, families.requests_for("qwen3_5")))])
            assert has_a_head(llm) == bool(speculation)
            assert not speculation or families.counter(llm, "vllm:spec_decode_num_drafts") > 20
    assert results[0] == results[1]
