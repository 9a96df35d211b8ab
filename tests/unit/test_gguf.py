"""GGUF's container, tokenizers and names on the hub. tests/engine/test_gguf.py runs models."""

import json
import struct
from pathlib import Path
from unicodedata import is_normalized

import gguf
import numpy as np
import pytest
from vllm.tokenizers import get_tokenizer

from hw_plugin import Refusal
from hw_plugin.formats.gguf import families, locate, model_files, tokenizer
from hw_plugin.formats.gguf.container import File
from tests.engine import llama_cpp, ollama

# llama.cpp keeps these vocabularies, with the ids that the original tokenizers give for 46 texts.
# transformers may choose a tokenizer's class by the model's type.
VOCABULARIES = {
    **{"llama-spm": "llama", "llama-bpe": "llama", "qwen2": "qwen2", "qwen35": "qwen3_5_text"},
    **{"gemma-4": "gemma4_text", "phi-3": "phi3", "refact": "granite", "gpt-2": "phi"},
    **{"command-r": "cohere", "starcoder": "gpt2", "mpt": "olmo"},
    **{"deepseek-llm": "deepseek_v2", "deepseek-coder": "llama", "bert-bge": "bert"},
}


@pytest.mark.parametrize("name", VOCABULARIES)
def test_token_ids_are_the_original_tokenizers(tmp_path, name):
    path = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    tokenizer.build(File(path)).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": VOCABULARIES[name]}))
    built = get_tokenizer(str(tmp_path))
    texts = (
        path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    expected = [
        [*map(int, line.split())] for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    # Qwen's own tokenizer composes accents first, which llama.cpp's lists leave out.
    cases = {x: ids for x, ids in zip(texts, expected, strict=False) if is_normalized("NFC", x)}
    assert len(cases) > 40
    assert {text: built.encode(text, add_special_tokens=False) for text in cases} == cases
    if name not in ("bert-bge", "phi-3"):  # These lose letter case, and spaces.
        assert [*map(built.decode, cases.values())] == [*cases]


def write(path, architecture="llama", tensors=(), **keys):
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {
        "block_count": 1,
        "embedding_length": 32,
        "attention.head_count": 2,
        "context_length": 9,
    }
    for key, value in (sizes | keys).items():
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(
            f"{architecture}.{key}", value
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["a", "b", "ab"])
    writer.add_token_merges(["a b"])
    for name in "token_embd.weight", *tensors:
        writer.add_tensor(name, np.ones((3, 32), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = write(tmp_path / "model.gguf").read_bytes()
    for size in range(len(whole)):
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        with pytest.raises(Refusal, match="Download it again"):
            model_files.folder_for(str(tmp_path / "cut.gguf"))


def test_an_absurd_number_anywhere_in_the_header_opens_or_is_refused(tmp_path):
    path = write(tmp_path / "model.gguf")
    whole, refused = path.read_bytes(), 0
    for at in range(4, gguf.GGUFReader(path).data_offset):
        for number in (struct.pack("<q", 1 << 62), struct.pack("<I", (1 << 32) - 1)):
            path.write_bytes(whole[:at] + number + whole[at + len(number) :])
            try:
                model_files.folder_for(str(path))
            except Refusal:
                refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "rwkv7"}, "its architecture, rwkv7, is not one of afmoe, apertus"),
        ({"architecture": "clip"}, "only a vision tower"),
        ({"block_count": 4_000_000_000}, "claims 4,000,000,000 layers"),
        ({"embedding_length": 1 << 31}, "sizes are not those of its tensors"),
        ({"attention.new_trick": 1}, "its key llama.attention.new_trick = 1 is not supported"),
        ({"attention.sliding_window": 4}, "llama.attention.sliding_window = 4 is not"),
        ({"rope.scaling.type": "spiral"}, "llama.rope.scaling.type = 'spiral' is not"),
        ({"attention.causal": 0}, "llama.attention.causal = 0 is not"),
        ({"tensors": ["blk.1.attn_q.weight"]}, "more layers than its header says"),
        ({"block_count": 2, "nextn_predict_layers": 1}, "nextn_predict_layers = 1 is not"),
        ({"block_count": "one"}, "its header makes no sense"),
    ],
)
def test_refusals(tmp_path, changes, message):
    with pytest.raises(Refusal, match=message):
        model_files.folder_for(str(write(tmp_path / "model.gguf", **changes)))


def test_a_familys_draft_layers_are_not_counted(tmp_path):
    tensors = ["blk.0.attn_q.weight", "blk.1.nextn.eh_proj.weight"]
    file = write(tmp_path / "model.gguf", "glm4", tensors, block_count=2, nextn_predict_layers=1)
    config = json.loads(Path(model_files.folder_for(str(file)), "config.json").read_text())
    assert config["num_hidden_layers"] == 1


def test_names_as_people_give_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = model_files.folder_for(str(write(tmp_path / "My Model.GGUF")))
    assert model_files.folder_for(" ~/My Model.GGUF\n") == folder
    assert locate.is_gguf(str(write(tmp_path / "sha256-12ab"))) and locate.is_gguf(
        "a/b-GGUF: q4_k_m"
    )
    (tmp_path / "folder.gguf").mkdir()
    assert not any(map(locate.is_gguf, ("a/b-GGUF", "s3://a/b", str(tmp_path / "folder.gguf"))))
    with pytest.raises(Refusal, match="No such file"):
        model_files.folder_for(str(tmp_path / "missing.gguf"))


def test_choosing_a_repositorys_files():
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    models = ["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m-BF16.gguf", "m.f16.gguf"]
    files = ["README.md", *models, *reversed(parts), "mmproj-F32.gguf", "mmproj-F16.gguf"]
    assert locate.choose(files, "q4_k_m") == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert locate.choose(files, "F16")[0] == "m.f16.gguf"
    assert locate.choose(files, "Q8_0")[:-1] == parts
    drafts = [f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "imatrix")]
    model = "A-Long-Name-For-The-Model-Q8_0.gguf"
    assert locate.choose([*drafts, "m-imatrix-Q8_0.gguf", model], "Q8_0") == [model]
    with pytest.raises(Refusal, match=r"of type Q4_XS\. It has: m-BF16\.gguf, m-IQ4_XS"):
        locate.choose(files, "Q4_XS")


def test_ollamas_store(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    store, model = tmp_path / ".ollama/models", write(tmp_path / "model.gguf").read_bytes()
    params = json.dumps({"temperature": 0.25, "stop": ["b"]}).encode()
    ollama.add(store, "registry.ollama.ai/library/tiny/latest", model=model, params=params)
    broken = ollama.add(store, "hf.co/Someone/Tiny-GGUF/Q8_0", model=model, template=b"{{ .X }}")
    ollama.add(store, "registry.ollama.ai/library/tiny/tuned", model=model, adapter=b"")
    (folder,) = {*map(model_files.folder_for, ("ollama:tiny", " Ollama: Tiny:latest\n"))}
    assert json.loads(Path(folder, "generation_config.json").read_text())["temperature"] == 0.25
    assert model_files.folder_for("ollama:hf.co/someone/tiny-gguf:q8_0") != folder
    broken.write_text(broken.read_text().replace("sha256:", "../../"))
    for name, message in (
        ("tiny:1b", "It has: hf.co/Someone/Tiny-GGUF:Q8_0, tiny:latest, tiny:tuned"),
        ("tiny:tuned", "has an adapter"),
        ("hf.co/someone/tiny-gguf:q8_0", "is not a digest"),
    ):
        with pytest.raises(Refusal, match=message):
            model_files.folder_for(f"ollama:{name}")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "other"))
    with pytest.raises(Refusal, match=r"No models could be read in .*other"):
        model_files.folder_for("ollama:tiny")


def test_the_manuals_table_of_architectures_is_current():
    manual = (Path(__file__).parents[2] / "docs/gguf.md").read_text()
    assert f"\n\n{families.markdown()}\n\n" in manual, "run `make docs`"
