"""The start-up trial, on a library whose candidate has whichever fault a test asks for."""

import subprocess
from pathlib import Path

import pytest

from hw_plugin.native import library, machine, trial
from hw_plugin.native.trial import Verdict
from tests.kernels import builds

ISAS, ON_TRIAL = ["plain_amx", "portable"], ["plain_amx"]


@pytest.fixture(scope="module")
def faulty():
    return builds.library_with(Path(__file__).with_name("wrong_kernels.cpp"))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("value", "the product on q4_k gives other results"),
        ("idle", "the product on q4_k gives other results"),
        ("batch", "the product on q4_k gives a row other results in a batch than alone"),
        ("attention", "attention gives other results"),
        ("illegal", "it crashed"),
    ],
)
def test_a_wrong_kernel_is_rejected_even_if_it_is_asked_for(faulty, monkeypatch, fault, complaint):
    monkeypatch.setenv("FAULT", fault)
    verdicts = trial.judge(faulty, ISAS, ON_TRIAL)
    assert str(verdicts["plain_amx"]).startswith(f"rejected against portable: {complaint}")
    assert trial.choose(ISAS, verdicts, named="plain_amx") == "portable"


def test_a_slow_kernel_is_used_only_if_it_is_asked_for(faulty, monkeypatch):
    monkeypatch.setenv("FAULT", "slow")
    verdicts = trial.judge(faulty, ISAS, ON_TRIAL)
    assert "agrees with portable, but is not faster" in str(verdicts["plain_amx"])
    assert trial.choose(ISAS, verdicts) == "portable"
    assert trial.choose(ISAS, verdicts, named="plain_amx") == "plain_amx"


def test_a_verdict_is_remembered_for_one_build_unless_its_file_is_damaged(
    faulty, tmp_path, monkeypatch
):
    def fault_found(fault, path=faulty):
        monkeypatch.setenv("FAULT", fault)
        return trial.judge(path, ISAS, ON_TRIAL)["plain_amx"].fault.split()[0]

    assert fault_found("attention") == fault_found("value") == "attention"
    (kept,) = tmp_path.glob("hw_plugin/trials/*.json")
    for damage in ("", "[]", '{"baseline": "portable"}', '{"baseline": 1, "speedups": [2]}'):
        kept.write_text(damage)
        assert fault_found("value") == "the"
    rebuilt = tmp_path / "rebuilt.so"
    rebuilt.write_bytes(faulty.read_bytes() + b"\0")
    assert fault_found("illegal", rebuilt) == "it"


def test_a_cache_that_cannot_be_written_costs_only_the_remembering(faulty, tmp_path, monkeypatch):
    (tmp_path / "hw_plugin").write_text("not a folder")
    monkeypatch.setenv("FAULT", "value")
    assert "q4_k" in trial.judge(faulty, ISAS, ON_TRIAL)["plain_amx"].fault


def test_a_trial_that_does_not_finish_is_not_remembered(faulty, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "slow")
    monkeypatch.setattr(trial, "TIME_LIMIT", 0.01)
    assert "did not finish" in trial.judge(faulty, ISAS, ON_TRIAL)["plain_amx"].fault
    assert not [*tmp_path.glob("hw_plugin/trials/*.json")]


@pytest.mark.parametrize(
    ("speedups", "wins"),
    [
        ([0.95, 4, 2, 1.2], True),
        ([0.98, 1.01, 1.3, 0.99], True),
        ([1.02, 1.04, 1.01, 1.0], False),
        ([0.6, 4, 2, 1.2], False),
        ([0.9, 0.9, 1.12, 0.9], False),
    ],
)
def test_what_wins(speedups, wins):
    assert Verdict("below", None, speedups).wins == wins


@pytest.mark.parametrize(("middle", "baseline"), [(2, "middle"), (1, "plain")])
def test_each_is_held_against_the_best_below_it_that_is_in_use(monkeypatch, middle, baseline):
    gains = {"top": 1, "middle": middle}
    monkeypatch.setattr(
        trial, "compare", lambda _, isa, below: Verdict(below, None, [gains[isa]] * 4)
    )
    isas = ["top", "middle", "plain", "portable"]
    verdicts = trial.judge(library.PATH, isas, gains)
    assert verdicts["top"].baseline == trial.choose(isas, verdicts) == baseline


def test_a_rejection_is_a_slow_path(monkeypatch):
    monkeypatch.setattr(library, "verdicts", lambda: {"amx": Verdict("avx512_bf16", "it crashed")})
    assert any("amx kernels were rejected" in message for message in machine.slow_paths())


def test_this_processors_instruction_sets_agree_with_each_other():
    best, *others = library.supported_isas()
    # `portable` has no fused multiply-add, so it rounds an input that is halfway between two codes
    # the other way. No trial has it for a baseline, and the kernel tests hold both to a reference.
    below = next((isa for isa in others if isa != "portable"), best)
    assert trial.compare(library.PATH, best, below).fault is None


def test_the_plain_build_of_amx_passes():
    subprocess.run([builds.wide(), "--compare", "plain_amx", "portable"], check=True)


@pytest.mark.emulated
@pytest.mark.parametrize("pair", [("neon_i8mm", "neon_dot"), ("neon_bf16", "neon_i8mm")])
def test_arms_matrix_instructions_pass(pair):
    runner = builds.for_machine("aarch64")
    subprocess.run(["qemu-aarch64", "-cpu", "max", runner, "--compare", *pair], check=True)
