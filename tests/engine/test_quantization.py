"""hw_int8 and hw_int4, as a model loads and from a saved checkpoint."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hw_plugin.formats.checkpoints import saved
from hw_plugin_tools import cli
from tests.engine import servers, tiny
from tests.engine.families import FAMILIES
from tests.engine.parity import (
    SMOL,
    TEXTS,
    assert_parity,
    bits,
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


def quantize_command(source, out, method):
    command = sys.executable, "-m", "hw_plugin_tools.cli", "quantize"
    return [*command, source, "--quantization", method, "--out", out]


def quantize(source, out, method):
    servers.run_apart(cli.main, [*map(str, quantize_command(source, out, method)[3:])])
    return out


def stored_in(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def floats_of(folder, plain):
    """A checkpoint for transformers, of the floats that the saved codes stand for."""
    plain.mkdir()
    weights = saved.weights(stored_in(folder).items(), {}, torch.float32)
    save_file({name: (x + 0).contiguous() for name, x in weights}, plain / "model.safetensors")
    config = (folder / "config.json").read_text().replace("quantization_config", "was")
    (plain / "config.json").write_text(config)
    return plain


def rounded_weights(folder, model, method):
    """Returns the floats that the saved codes stand for, once they are seen to be the model's."""
    weights = saved.weights(stored_in(folder).items(), {}, torch.float32)
    found, originals = {name: (x + 0).contiguous() for name, x in weights}, stored_in(model)
    errors = [
        (x - originals[name]).norm() / originals[name].norm()
        for name, x in found.items()
        if x.is_floating_point()
    ]
    assert 0.001 < max(errors) <= (0.01 if method == "hw_int8" else 0.1)
    return found


def answers(llm):
    return [
        *map(
            bits,
            llm.generate(random_prompts([1, 9, 100]), scored(8, prompt_logprobs=0, logprobs=20)),
        )
    ]


def every_expert(family):
    """Rounded activations can tip a router's near-tie."""
    sizes = FAMILIES[family].config if family in FAMILIES else {}
    experts = sizes.get("num_experts") or sizes.get("num_local_experts")
    return {"num_experts_per_tok": experts} if experts else {}


# Between them: biases, a tied head, fused and interleaved heads, transposed matrices, experts one
# by one, stacked and transposed, and a tensor that two layers share.
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen2", "hw_int4"),
        *(
            pytest.param(name, "hw_int4", marks=full)
            for name in ("gpt_oss", "bloom", "gpt2", "mixtral")
        ),
        pytest.param("granitemoe", "hw_int8", marks=full),
    ],
)
def test_a_saved_checkpoint_has_the_bits_of_quantizing_at_load(tmp_path, family, method):
    model = tiny.save(tmp_path / "model", family, **every_expert(family))
    out = quantize(model, tmp_path / "a folder", method)
    assert not [
        n for n, x in stored_in(out).items() if ":" not in n and x.numel() > 2000 and "wpe" not in n
    ]
    plain = floats_of(out, tmp_path / "plain")
    rounded_weights(out, model, method)
    with tiny.start(model, quantization=method) as llm:
        check(llm, plain)
        expected = answers(llm)
    with tiny.start(out) as llm:
        assert answers(llm) == expected


@full
def test_a_tensor_that_two_layers_share_is_saved_as_floats(tmp_path):
    model = tiny.save(tmp_path / "model", "gemma4_text-moe")  # Its keys are also its values.
    out = quantize(model, tmp_path / "out", "hw_int4")
    assert "model.layers.1.self_attn.k_proj.weight" in stored_in(out)
    with tiny.start(model, quantization="hw_int4") as llm:
        expected = answers(llm)
    with tiny.start(out) as llm:
        assert answers(llm) == expected


@full
@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("mixtral", {"enable_expert_parallel": True})]
)
def test_a_saved_checkpoint_on_two_ranks(tmp_path, family, options):
    model = tiny.save(tmp_path / "model", family, **every_expert(family))
    out = quantize(model, tmp_path / "out", "hw_int4")
    with tiny.start(out, **TWO_RANKS | options) as llm:
        check(llm, floats_of(out, tmp_path / "plain"))


def test_version_1_of_the_saved_format():
    """These tensors follow the manual, not the writer. They must open in every later release."""
    low = torch.arange(16, dtype=torch.uint8).repeat(2, 1) * 17  # Codes 0, 0, 1, 1 and so on.
    fields = {"shape": torch.tensor([3, 20, 0]), "input_scales": torch.arange(20.0)}
    pieces = [
        fields
        | {
            "rows": torch.tensor([2, 0]).int(),
            "low": low,
            "scales": torch.tensor([[0.5], [-2]]).half(),
        },
        fields
        | {"rows": torch.tensor([1]).int(), "low": low[:1], "scales": torch.ones(1, 1).half()}
        | {"high": torch.tensor([[1, 0, 8, 0]], dtype=torch.uint8)},
    ]
    stored = {f"w:{n}:{key}": x for n, piece in enumerate(pieces) for key, x in piece.items()}
    codes = torch.arange(20) // 2
    fifth = 16 * ((torch.arange(20) == 0) | (torch.arange(20) == 19))
    expected = torch.stack([(codes - 8) * -2, codes + fifth - 16, (codes - 8) / 2]) * torch.arange(
        20
    )
    assert not [*saved.unsupported({"version": 1})]
    ((name, weight),) = saved.weights(stored.items(), {}, torch.float32)
    assert name == "w" and torch.equal(weight + 0, expected)
    with pytest.raises(ValueError, match="lacks some of w"):
        [*saved.weights([item for item in stored.items() if ":0:" in item[0]], {}, torch.float32)]


def test_two_level_scales_in_version_1():
    fields = {
        "shape": torch.tensor([1, 512, 0]),
        "rows": torch.tensor([0]).int(),
        "low": torch.full((1, 256), 0xA3, dtype=torch.uint8),
        "scales": torch.tensor([[0.5, 4]]).half(),
        "multipliers": torch.arange(120, 136, dtype=torch.uint8)[None],
    }
    ((_, weight),) = saved.weights([(f"w:0:{k}", x) for k, x in fields.items()], {}, torch.float32)
    steps = torch.cat([0.5 * torch.arange(-8, 0), 4 * torch.arange(8)]).repeat_interleave(32)
    assert torch.equal(weight + 0, (torch.tensor([-5, 2]).repeat(256) * steps)[None])


def test_an_interrupted_write_leaves_nothing_that_looks_whole(tmp_path):
    with subprocess.Popen(quantize_command(SMOL, tmp_path / "out", "hw_int4")) as writer:
        while not [*tmp_path.rglob("codes-00003.safetensors")]:
            assert writer.poll() is None
            time.sleep(0.02)
        os.kill(writer.pid, signal.SIGKILL)
    assert not (tmp_path / "out").exists()
    assert not [*tmp_path.rglob("config.json")]


def test_quantize_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert cli.main(["quantize", SMOL, "--quantization", " HW-int8", "--out", str(tmp_path)]) == 2
    assert "is not an empty folder" in capsys.readouterr().err
    assert [*map(Path.read_text, tmp_path.iterdir())] == ["mine"]


@full
def test_a_real_model_and_its_utilities(tmp_path):
    out = quantize(SMOL, tmp_path / "out", "hw_int4")
    with engine(out, dtype="float32") as llm:
        outputs = llm.generate(TEXTS, scored(prompt_logprobs=0), use_tqdm=False)
        assert_parity(llm, outputs, floats_of(out, tmp_path / "plain"))
        core = llm.llm_engine.engine_core
        # Only the down projections have a width that suits two-level scales.
        weights = {6.5: 28.3e6, 5.5: 28.0e6, 5.3125: 25.7e6, 4.5: 51.6e6, 4.3125: 0.9e6}
        size = pytest.approx(sum(bits * count for bits, count in weights.items()) / 8, rel=0.01)
        assert core.get_memory_usage()["weights_bytes"] == size
        assert core.get_hfu_info(1, 1, 2)["decode"]["bytes"] == size
        with pytest.raises(Exception, match="reload_weights with quantized weights"):
            llm.collective_rpc("reload_weights")


@full
def test_random_weights(tmp_path):
    with tiny.start(
        tiny.save(tmp_path, "llama"), quantization="hw_int8", load_format="dummy"
    ) as llm:
        assert llm.generate(random_prompts([3]), scored(2))[0].outputs[0].finish_reason == "length"
