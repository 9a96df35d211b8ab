"""The contract that every one of our hijacks keeps, on the installed vLLM."""

import subprocess
import sys
from pathlib import Path

import pytest

import hijacks
from hijacks import State
from hw_plugin_tools import cli


@pytest.fixture(params=hijacks.declared(), ids=lambda hijack: hijack.name)
def hijack(request, monkeypatch):
    request.param.undo()
    yield request.param
    monkeypatch.undo()
    request.param.undo()
    request.param.install()


def test_it_fits_and_comes_off(hijack):
    for _ in range(2):
        hijack.install()
        hijack.import_targets()
        assert hijack.state == State.ACTIVE
        assert all(target.applied for target in hijack.targets)
        hijack.undo()
        assert not any(target.applied for target in hijack.targets)


def test_its_switch_turns_it_off(hijack, monkeypatch):
    monkeypatch.setenv(hijack.toggle, "off")
    hijack.install()
    assert hijack.state == State.OFF


def test_it_lives_in_the_module_of_its_name(hijack):
    assert sys.modules[f"hijacks.{hijack.name}"].hijack is hijack


def test_declaring_imports_neither_vllm_nor_torch():
    code = "import sys, hijacks; hijacks.declared(); assert not {'vllm', 'torch'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_manuals_table_is_current(capsys):
    cli.main(["patches", "--markdown"])
    manual = (Path(__file__).parents[2] / "docs/hijacks.md").read_text()
    assert manual.endswith(capsys.readouterr().out), "run `make docs`"
