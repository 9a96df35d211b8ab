"""The package as users get it, run outside the checkout."""

import importlib.util
import os
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.engine.parity import SMOL

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
# No __main__ guard: a plain script has to work.
JOB = f"""
import hw_plugin, vllm
llm = vllm.LLM({SMOL!r}, kv_cache_memory_bytes=1 << 29)
question = [dict(role="user", content="What is the capital of France?")]
print(hw_plugin.__file__, llm.chat(question, vllm.SamplingParams(temperature=0))[0].outputs[0].text)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_a_wheel(folder):
    # uv builds a source distribution first, and the wheel from that.
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    (wheel,) = folder.glob("*-py3-none-linux_*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if "dist-info" not in top} == {
        "hijacks",
        "hw_plugin",
        "hw_plugin_tools",
    }
    return wheel


def from_git(folder):
    return f"git+{ROOT.as_uri()}@{run('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"


@pytest.mark.full
@pytest.mark.parametrize("source", [from_a_wheel, from_git])
def test_installed(source, tmp_path):
    venv = tmp_path / "venv"
    run(UV, "venv", "--python", sys.executable, venv)
    run(UV, "pip", "install", "--python", venv, "--no-deps", source(tmp_path))
    # Borrows the dependencies. A folder added this way does not bring its editable installs.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    (tmp_path / "job.py").write_text(JOB)
    outside = {"cwd": tmp_path, "env": os.environ | {"PATH": str(venv / "bin")}}
    assert f"{packages}/hw_plugin/__init__.py The capital of France is Paris" in run(
        "python", "job.py", **outside
    )
    assert "active: nothing else claims" in run("hw-plugin", "doctor", **outside)


def test_the_kernels_folder_hides_no_package():
    assert ROOT / "kernels" not in Path(importlib.util.find_spec("kernels").origin).parents
