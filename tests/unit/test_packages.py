from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_wheel_holds_every_package():
    """setup.py leaves out a folder with no __init__.py, which an editable install still finds."""
    folders = {
        file.parent
        for top in ("hijacks", "hw_plugin", "tools")
        for file in (ROOT / top).rglob("*.py")
    }
    assert not {folder for folder in folders if not (folder / "__init__.py").exists()}
