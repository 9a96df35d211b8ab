import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_wheel_holds_every_package():
    """An editable install finds one that pyproject.toml leaves out, so no other test would fail."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join((name, *file.parent.relative_to(ROOT / folder).parts))
        for name, folder in declared["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert found == set(declared["packages"])
