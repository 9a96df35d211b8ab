"""Quantized models, against transformers on the floats that their codes stand for."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hw_plugin.native import ops
from hw_plugin.quantization import ONLINE
from tests.engine import tiny
from tests.engine.families import FAMILIES
from tests.engine.parity import (
    SMOL,
    TEXTS,
    assert_parity,
    engine,
    on_runner,
    random_prompts,
    scored,
)

full = pytest.mark.full
TWO_RANKS = {"tensor_parallel_size": 2}


def check(llm, plain):
    assert_parity(
        llm, llm.generate(random_prompts([1, 9, 100]), scored(8, prompt_logprobs=0)), plain
    )
    assert on_runner(llm, lambda runner: runner.graphs.steps["eager"]) == 1  # The warm-up.


@torch.no_grad()
def round_trip(source, folder, bits):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    for name, weights in model.named_parameters():
        if weights.dim() > 1 and not name.endswith(("gate.weight", "router.weight")):
            for weight in weights.view(-1, *weights.shape[-2:]):
                packed = ops.pack(weight, bits=8 if weights in tables else bits)
                weight.copy_(
                    ops.packed_rows(packed, weight.shape, torch.arange(len(weight)), weight.dtype)
                )
    model.save_pretrained(folder)
    return folder


# transformers holds these families' matrices as vLLM does, so round_trip gives the same codes.
ROUNDED = (
    *("llama", "qwen2", "qwen3", "mistral", "gemma2", "bloom", "gpt_neox", "cohere"),
    *("granitemoe", "mixtral", "qwen2_moe", "qwen3_moe"),
)
QUICK = {("qwen2", "hw_int4"), ("granitemoe", "hw_int8")}


@pytest.mark.parametrize(
    ("family", "method"),
    [
        pytest.param(family, method, marks=() if (family, method) in QUICK else full)
        for family in ROUNDED
        for method in ONLINE
    ],
)
def test_as_it_loads(tmp_path, family, method):
    # Rounded activations can tip a router's near-tie, so every expert is chosen here.
    sizes = FAMILIES[family].config
    experts = sizes.get("num_experts") or sizes.get("num_local_experts")
    changes = {"num_experts_per_tok": experts} if experts else {}
    model = tiny.save(tmp_path / "model", family, **changes)
    with tiny.start(model, quantization=method) as llm:
        check(llm, round_trip(model, tmp_path / "plain", ONLINE[method]))


@full
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", TWO_RANKS), ("mixtral", TWO_RANKS | {"enable_expert_parallel": True})],
)
def test_as_it_loads_on_two_ranks(tmp_path, family, options):
    model = tiny.save(tmp_path / "model", family, **tiny.WHOLE_GROUPS)
    with tiny.start(model, quantization="hw_int4", **options) as llm:
        check(llm, round_trip(model, tmp_path / "plain", 4))


def test_a_real_model_and_its_utilities(tmp_path):
    with engine(SMOL, quantization="hw_int4", dtype="float32") as llm:
        outputs = llm.generate(TEXTS, scored(prompt_logprobs=0), use_tqdm=False)
        assert_parity(llm, outputs, round_trip(SMOL, tmp_path, 4))
        core = llm.llm_engine.engine_core
        # 106 million weights in the layers, at 4.75 bits, and 28 million in the table, at 8.5.
        size = pytest.approx((106.2e6 * 4.75 + 28.3e6 * 8.5) / 8, rel=0.005)
        assert core.get_memory_usage()["weights_bytes"] == size
        assert core.get_hfu_info(1, 1, 2)["decode"]["bytes"] == size
        with pytest.raises(Exception, match="cannot be reloaded"):
            llm.collective_rpc("reload_weights")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    subprocess.run([sys.executable, "-m", "tests.engine.checkpoints", folder], check=True)
    return folder


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("w8a8", "w4a16", "gptq", "awq")),
        *(
            pytest.param(name, {}, marks=full)
            for name in ("w8a8-static", "w8a16", "w4a16-asymmetric", "gptq-8")
        ),
        *(
            pytest.param(name, TWO_RANKS, marks=full)
            for name in ("w8a8", "w4a16-asymmetric", "gptq", "awq")
        ),
    ],
)
def test_published(published, name, options):
    plain = published / f"{name}-plain"
    with tiny.start(published / name, dtype="float16", **options) as llm:
        check(llm, plain)
        held = on_runner(
            llm, lambda r: r.model.model.layers[1].mlp.down_proj.weight.unpack().tolist()
        )
    expected = AutoModelForCausalLM.from_pretrained(plain).model.layers[1].mlp.down_proj.weight
    assert torch.equal(torch.tensor(held), expected[:, : len(held[0])].half().float())


@full
def test_a_weight_that_never_came_is_not_quantized_in_silence(tmp_path, capfd):
    file = tiny.save(tmp_path, "llama") / "model.safetensors"
    save_file({name: x for name, x in load_file(file).items() if "o_proj" not in name}, file)
    with pytest.raises(RuntimeError), tiny.start(tmp_path, quantization="hw_int8"):
        pass
    assert "that no weight was loaded into" in "".join(capfd.readouterr())
    with tiny.start(tmp_path, quantization="hw_int8", load_format="dummy") as llm:
        assert llm.generate(random_prompts([3]), scored(2))[0].outputs[0].finish_reason == "length"
