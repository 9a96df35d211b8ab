"""Published checkpoints, against transformers on the floats that their codes stand for."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs

from hw_plugin.formats.checkpoints import readers
from hw_plugin.formats.lazy import LazyWeight
from tests.engine import checkpoints, tiny
from tests.engine.parity import engine, on_runner
from tests.engine.test_families import formats_in_use
from tests.engine.test_quantization import TWO_RANKS, check

full = pytest.mark.full


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    subprocess.run([sys.executable, "-m", "tests.engine.checkpoints", folder], check=True)
    return folder


@pytest.mark.parametrize(
    "name", [*(f"qwen2-{name}" for name in checkpoints.FORMATS), "gpt_oss-mxfp4"]
)
def test_every_weight_keeps_its_value(published, name):
    scheme = json.loads((published / name / "config.json").read_text())["quantization_config"]
    readers.check_checkpoint(scheme)
    stored = load_file(published / name / "model.safetensors")
    found = dict(
        readers.module_for(scheme["quant_method"]).weights(stored.items(), scheme, torch.float32)
    )
    expected = load_file(published / f"{name}-plain/model.safetensors")
    assert found.keys() == expected.keys()
    assert any(isinstance(weight, LazyWeight) for weight in found.values())
    for key, weight in found.items():
        # NVFP4 has three factors, which may be multiplied in either order.
        torch.testing.assert_close(weight + 0, expected[key], rtol=3e-7 * ("nvfp4" in name), atol=0)


def layer_bytes(runner):
    weights = [
        w for name, w in runner.model.named_parameters() if hasattr(w, "parts") and "layers" in name
    ]
    return sum(
        part.packed.data.nbytes
        for w in weights
        if w.parts[0].packed.data.dtype == torch.uint8
        for part in w.parts
    )


QUICK = {"qwen2-gptq-desc-act", "qwen3_moe-native-fp8-block", "gpt_oss-mxfp4"}
DENSE = ("w8a8", "w4a16", "fp8-channel", "nvfp4", "gptq", "gptq-desc-act", "awq", "auto-round")
MIXTURES = ("w8a8", "w4a16", "native-fp8-block", "modelopt-nvfp4", "mxfp4", "gptq-desc-act", "awq")
NAMES = [*(f"qwen2-{n}" for n in DENSE), *(f"qwen3_moe-{n}" for n in MIXTURES), "gpt_oss-mxfp4"]


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else full) for n in NAMES])
def test_it_runs_at_its_own_size(published, name):
    with tiny.start(published / name) as llm:
        check(llm, published / f"{name}-plain")
        held = on_runner(llm, layer_bytes)
    plain = load_file(published / f"{name}-plain/model.safetensors")
    stored = load_file(published / name / "model.safetensors")
    own = (x for key, x in stored.items() if key not in plain or x.dtype != plain[key].dtype)
    assert 0.85 < held / sum(x.nbytes for x in own) < 1.1


def test_mistrals_own_fp8(published):
    with engine(published / "mistral-fp8", **tiny.OPTIONS) as llm:
        check(llm, published / "mistral-fp8-plain")
        assert on_runner(llm, formats_in_use) >= {"float8"}


def test_a_checkpoint_does_not_choose_the_kv_caches_type(published):
    arguments = EngineArgs(str(published / "qwen2-modelopt-nvfp4"), **tiny.OPTIONS)
    assert arguments.create_engine_config().cache_config.cache_dtype == "auto"


@full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2-w4a16-asymmetric", {}),
        ("qwen2-gptq-desc-act", {}),
        ("qwen3_moe-fp8-block", {}),
        ("qwen3_moe-gptq-desc-act", {"enable_expert_parallel": True}),
        ("gpt_oss-mxfp4", {}),
    ],
)
def test_on_two_ranks(published, name, options):
    with tiny.start(published / name, **TWO_RANKS | options) as llm:
        check(llm, published / f"{name}-plain")
