"""`--part` and `--resume`, on a small project of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

FILES = 12
TEST = "import os\ndef test_it():\n    assert os.environ.get('BROKEN') != '{}'\n"


@pytest.fixture
def project(tmp_path):
    for number in range(FILES):
        (tmp_path / f"test_{number}.py").write_text(TEST.format(number))
    (tmp_path / ".gitignore").write_text("__pycache__\n")
    git = "git -c user.name=test -c user.email=test@example.invalid"
    subprocess.run(
        f"git init -q && git add . && {git} commit -qm First", shell=True, cwd=tmp_path, check=True
    )
    return tmp_path


def ran(project, *options, broken=""):
    """Returns the numbers of the files whose tests ran."""
    environment = os.environ | {
        "BROKEN": broken,
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
    }
    command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.parts", *options]
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 1, 5), done.stderr
    return sorted(map(int, re.findall(r"^test_(\d+)\.py::test_it ", done.stdout, re.M)))


def test_the_parts_together_run_each_test_once(project):
    parts = [ran(project, f"--part={index}/3") for index in (1, 2, 3)]
    assert all(parts)
    assert sorted(number for part in parts for number in part) == [*range(FILES)]


def test_a_resumed_run_repeats_only_what_has_not_passed_on_this_code(project):
    assert len(ran(project, "--resume", broken="4")) == FILES
    assert ran(project, "--resume") == [4]
    assert ran(project, "--resume") == []
    for name in "test_0.py", "new.py":
        with (project / name).open("a") as file:
            file.write("# A change.\n")
        assert len(ran(project, "--resume")) == FILES
