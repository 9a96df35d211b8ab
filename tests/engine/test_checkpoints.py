"""A checkpoint means what it does to transformers, and one with a gap is refused."""

import re

import pytest
from safetensors.torch import load_file, save_file

from tests.engine import test_lora, tiny
from tests.engine.parity import assert_parity, random_prompts, scored

full = pytest.mark.full


def check(llm):
    assert_parity(llm, llm.generate(random_prompts([1, 100]), scored(8)))


def without(folder, pattern):
    file = folder / "model.safetensors"
    save_file(
        {name: x for name, x in load_file(file).items() if not re.search(pattern, name)}, file
    )
    return folder


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"attention_bias": False}, {}),
        pytest.param({"lm_head_bias": False}, {}, marks=full),
        pytest.param({}, test_lora.LORA, marks=full),
        pytest.param({"attention_bias": False}, {"tensor_parallel_size": 2}, marks=full),
    ],
    ids=["no-attention-bias", "no-head-bias", "lora", "two-ranks"],
)
def test_the_biases_of_phi_moe(tmp_path, changes, options):
    with tiny.start(tiny.save(tmp_path, "phimoe", **changes), **options) as llm:
        check(llm)


@pytest.mark.parametrize("tuning", [True, pytest.param(False, marks=full)])
def test_llama_4_scales_its_queries_as_its_configuration_says(tmp_path, tuning):
    folder = tiny.save(tmp_path, "llama4_text", attn_temperature_tuning=tuning, floor_scale=8)
    with tiny.start(folder) as llm:
        check(llm)


@pytest.mark.parametrize(
    ("family", "missing", "named", "method"),
    [
        ("llama", "1.self_attn.o_proj", "lacks some of model.layers.1.self_attn.o_proj", None),
        *(
            pytest.param(*case, marks=full)
            for case in (
                ("llama", "1.self_attn.k_proj", "layers.1.self_attn.qkv_proj.weight", None),
                ("llama", "o_proj", "lacks some of model.layers.0.self_attn.o_proj", "hw_int8"),
                ("llama", "embed_tokens", "lacks some of model.embed_tokens", "hw_int8"),
                ("llama", "model.norm", "not initialized from checkpoint", "hw_int8"),
                ("qwen2", "0.self_attn.v_proj.bias", "layers.0.self_attn.qkv_proj.bias", None),
                ("mixtral", r"experts\.1\.w2", "lacks some of model.layers.0", None),
            )
        ),
    ],
)
def test_a_gap_is_refused(tmp_path, capfd, family, missing, named, method):
    folder = without(tiny.save(tmp_path, family), missing)
    with pytest.raises(RuntimeError), tiny.start(folder, quantization=method):
        pass
    assert named in "".join(capfd.readouterr())
