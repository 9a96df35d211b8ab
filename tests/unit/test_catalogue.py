"""Which models `hw-plugin serve` offers, for a command line and a YAML file."""

import pytest

from hw_plugin import Refusal
from hw_plugin_tools.serve import catalogue

CLEAN = "models:\n  - model: a/b\n    name: chat\n    aliases: [x, y]\n    max-model-len: 9\n"


def read(folder, text):
    (folder / "m.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return catalogue.read([], folder / "m.yaml")


def test_a_folder_of_gguf_files_stands_for_each_model_in_it(tmp_path):
    names = "a.Q4.gguf B.GGUF ._a.gguf mmproj-a.gguf c-00001-of-00002.gguf c-00002-of-00002.gguf x"
    for name in names.split():
        (tmp_path / name).touch()
    models = catalogue.read([str(tmp_path), " a/b "], None)
    assert [model.name for model in models] == ["B", "a.Q4", "c", "a/b"]
    assert models[2].source == str(tmp_path / "c-00001-of-00002.gguf")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", " \r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("max-model-len", "--Max_Model_Len").replace("models", "Models"),
        CLEAN.replace("name:", "served-model-name:").replace("a/b", "' a/b '"),
    ],
)
def test_a_file_as_people_write_it(tmp_path, text):
    assert read(tmp_path, text) == [
        catalogue.Model("a/b", ["chat", "x", "y"], {"max-model-len": 9})
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must have one key"),
        ("models: []", "Name a model"),
        ("models: [[]]", "entry 1 of .* must be a model's name"),
        (CLEAN + "    model: c/d\n", "`model` is there twice"),
        (CLEAN + "    dtype:\n", "`dtype` in entry 1 .* has no value"),
        (CLEAN + "  - {model: c/d, name: y}\n", "Two models are called 'y'"),
        (CLEAN.replace("chat", "3.10"), "Put a number in quotes"),
        (CLEAN.replace("a/b", "./nowhere"), "There is no file or folder"),
        (CLEAN.replace("    ", "\t"), "Cannot read"),
        ("models: " + "[" * 9999, "Cannot read"),
        ("#" * (2 << 20), "is over 1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, text)
