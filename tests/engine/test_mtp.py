"""A model's own MTP layer drafts with no flag, from a checkpoint or a GGUF file."""

import pytest
from safetensors.torch import load_file

from hw_plugin.features.speculation.worker import Speculation
from tests.engine import gguf_models, heads, llama_cpp, ollama, tiny
from tests.engine import test_families as families
from tests.engine.drafting import ALWAYS, accepted_by_both, share_right, switched
from tests.engine.parity import bits, on_runner
from tests.engine.test_ollama import renamed

full = pytest.mark.full
# What an older Ollama's converter did to the names of the MTP layer's tensors.
OLLAMAS = (
    r"input_layernorm=attn_norm post_attention_layernorm=post_attention_norm mlp.(\w+)_proj=ffn_\1 "
    r"self_attn.o_proj=attn_output self_attn.(.)_proj=attn_\1 self_attn.(.)_norm=attn_\1_norm"
)


def has_a_head(llm):
    return on_runner(llm, lambda runner: runner.find(Speculation).draft_network is not None)


@full
@pytest.mark.parametrize(
    ("name", "modules"),
    [
        *(("qwen3_5_text", 1), ("qwen3_5_moe_text", 1), ("qwen3_next", 1), ("qwen3_5_text", 2)),
        *(("deepseek_v3", 1), ("glm4_moe", 2), ("glm4_moe_lite", 1), ("nemotron_h", 1)),
        *(("deepseek_v32", 1), ("glm_moe_dsa", 1)),
    ],
)
def test_a_trained_head_is_nearly_always_right(tmp_path, name, modules):
    folder = heads.save(name, tmp_path / "checkpoint", modules=modules)
    with tiny.start(folder, **ALWAYS) as llm:
        assert share_right(llm, modules) > 0.9
    if name == "deepseek_v3":  # llama.cpp's converter drops this family's layer.
        return
    llama_cpp.convert((folder, file := tmp_path / "whole.gguf", "--outtype", "q8_0"))
    with gguf_models.start(name, file, **ALWAYS) as llm:
        assert share_right(llm, modules) > 0.9


@full
def test_a_head_in_a_file_of_its_own_and_in_ollamas_two_layouts(trained, tmp_path, monkeypatch):
    name, model, head = "qwen3_5_text", tmp_path / "model.gguf", tmp_path / "mtp-model.gguf"
    # Each in a process of its own, since the converter remembers these flags.
    llama_cpp.convert((trained, model, "--no-mtp"))
    llama_cpp.convert((trained, head, "--mtp"))
    stored = load_file(trained / "model.safetensors")
    older = {renamed(key, OLLAMAS): x.numpy() for key, x in stored.items() if key[:4] == "mtp."}
    older = gguf_models.edited(model, tmp_path / "blob", more=older)
    store, library = tmp_path / "store", "registry.ollama.ai/library"
    ollama.add(store, f"{library}/apart/latest", model=model.read_bytes(), draft=head.read_bytes())
    ollama.add(store, f"{library}/older/latest", model=older.read_bytes())
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    for file in (model, "ollama:apart", "ollama:older"):
        with gguf_models.start(name, file, **ALWAYS) as llm:
            assert share_right(llm, 1) > 0.9


@pytest.mark.parametrize("modules", [1, pytest.param(2, marks=full)])
def test_the_answers_are_the_same_and_a_broken_head_is_left_out(tmp_path, modules):
    name = "qwen3_5_text"
    folder, results = heads.save(name, tmp_path, steps=0, modules=modules), []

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
        assert share_right(llm, 1) > 0.9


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


@full
def test_as_many_drafts_stand_as_in_llama_server(trained, tmp_path):
    llama_cpp.convert((trained, file := tmp_path / "unfused.gguf", "--outtype", "f32"))
    three = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    same = "--spec-type", "draft-mtp", "--spec-draft-n-max", "3", "--spec-draft-p-min", "0"
    with (
        llama_cpp.server(file, *same) as peer,
        gguf_models.start("qwen3_5_text", file, **ALWAYS | three) as llm,
    ):
        ours, theirs = accepted_by_both(llm, peer)
    assert ours >= 0.95 * theirs  # We draft no token that the answer has no room for.
