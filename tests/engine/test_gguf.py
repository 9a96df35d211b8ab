"""llama.cpp's GGUF files, against transformers on the floats that their codes stand for."""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import requests
import torch
import transformers as hf
from huggingface_hub import snapshot_download

from hw_plugin_tools.bench import server as bench_server
from tests.engine import gguf_models, llama_cpp, test_families, test_quantization, tiny, tiny_media
from tests.engine.gguf_models import KNOWN, TOO_NEW, edited, has_tower, start
from tests.engine.parity import (
    SMOL,
    TEXTS,
    assert_parity,
    bits,
    engine,
    graph_breaks,
    on_runner,
    random_prompts,
    scored,
)
from tests.engine.servers import launch
from tests.engine.test_quantization import quantize, quantize_command

full = pytest.mark.full
converted = gguf_models.converted
QUICK = ("llama", "qwen3_5_moe_text", "gemma3")
# Every type, and different ones in the matrices that vLLM fuses.
MIXTURE = "attn_q=q2_k attn_k=q5_1 attn_v=f16 attn_output=q5_k attn_qkv=q5_0 attn_gate=iq4_nl "
MIXTURE += "ffn_gate=iq4_xs ffn_up=q3_k ffn_down=q6_k ssm_out=q4_k ssm_in=q4_1"


def check(llm, name, plain):
    asked = test_families.requests_for(name if has_tower(name) else "llama")
    assert_parity(llm, test_families.run(llm, asked), plain, [prompt for prompt, _ in asked])
    assert graph_breaks(llm) == []


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=full) for name in TOO_NEW)])
def test_a_family_in_8_bits(converted, name):
    file = converted[name].root / "q8_0.gguf"
    with start(name, file) as llm:
        assert "int8" in on_runner(llm, test_families.formats_in_use)
        check(llm, name, converted[name].floats_of(file))


def test_suppressed_tokens_are_never_drawn(converted, tmp_path):
    keys = {"tokenizer.ggml.suppress_tokens": [*range(1, 259, 2)]}
    file = edited(converted["llama"].root / "f32.gguf", tmp_path / "edited.gguf", keys)
    with start("llama", file) as llm:
        outputs = llm.generate(random_prompts([3, 9]), scored(40, temperature=1, logprobs=None))
    assert {token % 2 for output in outputs for token in output.outputs[0].token_ids} == {0}


@full
def test_quantizing_a_file_of_floats(converted, tmp_path):
    model, file = converted["llama"], tmp_path / "f16.gguf"
    llama_cpp.convert((model.folder, file, "--outtype", "f16"))
    with tiny.start(quantize(file, tmp_path / "out", "hw_int8")) as llm:
        assert on_runner(llm, test_families.formats_in_use) == {"int8"}
        test_quantization.check(llm, model.folder)
    command = quantize_command(model.root / "q8_0.gguf", tmp_path / "again", "hw_int4")
    assert "is already quantized" in subprocess.run(command, capture_output=True, text=True).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f16.gguf", "out"]


def mixed(model, stem, *options):
    types = [word for pair in MIXTURE.split() for word in ("--tensor-type", pair)]
    types += gguf_models.overrides(model.name)
    llama_cpp.quantize(
        model.root / "f32.gguf", model.root / f"{stem}.gguf", "Q4_K_M", *types, *options
    )
    return model.root / f"{stem}.gguf"


@full
@pytest.mark.parametrize("name", KNOWN)
def test_a_family_in_a_mixture_of_types(converted, name):
    file = mixed(converted[name], "mixed")
    with start(name, file) as llm:
        assert len(on_runner(llm, test_families.formats_in_use)) > (2 if name == "mamba2" else 3)
        check(llm, name, converted[name].floats_of(file))


@full
@pytest.mark.parametrize("name", ["qwen3_5_moe_text"])
def test_on_two_ranks_which_cut_through_blocks(converted, name):
    file = mixed(converted[name], "for-two")
    with start(name, file, tensor_parallel_size=2) as llm:
        check(llm, name, converted[name].floats_of(file))


@full
def test_a_split_file_with_fused_matrices(converted):
    model = converted["llama"]
    fused, whole = model.root / "fused.gguf", model.root / "whole.gguf"
    llama_cpp.convert((model.folder, fused, "--outtype", "f32", "--fuse-qkv"))
    llama_cpp.quantize(
        fused, whole, "Q8_0", "--tensor-type", "ffn_up=iq3_s", "--tensor-type", "attn_qkv=f32"
    )
    split = "llama-gguf-split", "--split-max-tensors", "5", whole, model.root / "part"
    subprocess.run(split, check=True, capture_output=True)
    with start("llama", next(model.root.glob("part-00002-*"))) as llm:
        check(llm, "llama", model.floats_of(whole))


def even_importance(file, out):
    """The matrix that llama-quantize asks for, with every input as important as the next."""
    matrices = [t for t in gguf.GGUFReader(file).tensors if len(t.shape) > 1]
    with out.open("wb") as written:
        written.write(struct.pack("i", len(matrices)))
        for tensor in matrices:
            count, name = int(tensor.n_elements // tensor.shape[1]), tensor.name.encode()
            entry = len(name), name, 1, count, *[1.0] * count
            written.write(struct.pack(f"=i{len(name)}sii{count}f", *entry))
    return out


@full
@pytest.mark.parametrize("name", ["qwen3_5_moe_text"])
def test_the_smallest_types_compact_and_expanded(converted, name, monkeypatch):
    model, results = converted[name], []
    source, file = model.root / "f32.gguf", model.root / "smallest.gguf"
    types = "ffn_gate_exps=iq1_s ffn_up_exps=iq2_xxs ffn_down_exps=iq3_s ffn_gate_shexp=iq1_m "
    types += "ffn_up_shexp=iq2_xs attn_gate=iq2_s ssm_out=iq3_xxs attn_output=tq1_0 attn_q=tq2_0"
    options = [word for pair in types.split() for word in ("--tensor-type", pair)]
    importance = even_importance(source, model.root / "even.dat")
    llama_cpp.quantize(source, file, "Q4_K_M", "--imatrix", importance, *options)
    plain = model.floats_of(file)
    for mode in ("auto", "off"):
        monkeypatch.setenv("HW_PLUGIN_EXPAND_IQ", mode)
        monkeypatch.setenv("HW_PLUGIN_THREADS", "2")
        with start(name, file) as llm:
            used = on_runner(llm, test_families.formats_in_use)
            assert sum(format.endswith("compact") for format in used) == (mode == "off") * 8
            assert "int8" not in used
            check(llm, name, plain)
            results.append([*map(bits, llm.generate(random_prompts([3, 40]), scored(8)))])
    assert results[0] == results[1]


@full
def test_as_a_draft_and_under_an_adapter(converted, tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    model = converted["llama"]
    file = mixed(model, "target")
    asked = test_families.requests_for("llama")
    drafting = {"model": str(model.root / "q8_0.gguf"), "num_speculative_tokens": 3}
    with start("llama", file, speculative_config=drafting) as llm:
        drafted = [*map(bits, test_families.run(llm, asked))]
    torch.manual_seed(0)
    base = hf.AutoModelForCausalLM.from_pretrained(model.floats_of(file))
    adapted = peft.get_peft_model(
        base,
        peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False),
    )
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    with start("llama", file, enable_lora=True, dtype="float32") as llm:
        assert [*map(bits, test_families.run(llm, asked))] == drafted
        adapter = LoRARequest("a", 1, str(tmp_path / "adapter"))
        outputs = llm.generate(asked[3][0], scored(prompt_logprobs=0), lora_request=adapter)
        assert_parity(llm, outputs, tmp_path / "merged")


def downloaded(name):
    return snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]
    )


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    file = tmp_path_factory.mktemp("my models") / "Smol 135M.GGUF"
    llama_cpp.convert((downloaded(SMOL), file.with_suffix(".gguf"), "--outtype", "q8_0"))
    return file.with_suffix(".gguf").rename(file)


def test_vllm_serve_with_no_other_flag(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with launch(str(smol)) as server:
        server.wait_until_healthy()
        body = {"model": str(smol), "messages": messages, "temperature": 0, "max_tokens": 99}
        reply = requests.post(f"{server.url}/v1/chat/completions", json=body).json()
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["choices"][0]["finish_reason"] == "stop"
    original = hf.AutoTokenizer.from_pretrained(SMOL)
    expected = original.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert reply["usage"]["prompt_tokens"] == len(expected)


@full
def test_the_benchmark_finds_llama_cpps_perplexity(smol, tmp_path):
    text = tmp_path / "licence.txt"
    text.write_text((Path(__file__).parents[2] / "LICENSE").read_text()[:7000])
    command = sys.executable, "-m", "hw_plugin_tools.cli", "bench", smol, "--suite", "perplexity"
    options = "--text", text, "--llama-cpp", "llama-perplexity"
    subprocess.run([*command, *options], cwd=tmp_path, check=True)
    (row,) = json.loads((tmp_path / "hw-plugin-bench.json").read_text())["rows"]
    assert row["ratio"]["llama.cpp"] == pytest.approx(1, abs=0.005)


@full
def test_from_the_hubs_cache_and_beside_vllms_own_plugin(smol, tmp_path):
    repository, commit = tmp_path / "hub/models--someone--Smol-GGUF", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "snapshots" / commit / "Smol-Q8_0.gguf").symlink_to(smol)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    install = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"
    subprocess.run([*install, tmp_path / "other", "vllm-gguf-plugin"], check=True)
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(tmp_path / "other")]))
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub"), PYTHONPATH=paths)
    # The whole command, since these variables are read as it imports.
    with bench_server.launch("someone/Smol-GGUF:q8_0", "--load-format", "gguf") as server:
        server.wait_until_healthy()
        body = {"prompt": TEXTS[1], "temperature": 0, "max_tokens": 3}
        assert "Paris" in requests.post(f"{server.url}/v1/completions", json=body).text


@full
@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_an_embedder_with_no_extension(tmp_path, model):
    from sentence_transformers import SentenceTransformer

    folder = shutil.copytree(downloaded(model), tmp_path / "original")
    if (
        "multilingual" in model
    ):  # Its tokenizer is XLM-RoBERTa's, which is how the converter knows it.
        config = json.loads((folder / "config.json").read_text())
        config |= {"architectures": ["XLMRobertaModel"], "pad_token_id": None}
        (folder / "config.json").write_text(json.dumps(config))
    llama_cpp.convert((folder, tmp_path / "model.gguf", "--outtype", "q8_0"))
    texts = [*TEXTS, "Déjà vu: 你好,  WORLD!"]
    with engine((tmp_path / "model.gguf").rename(tmp_path / "sha256-0a1b")) as llm:
        outputs = llm.embed(texts)
    original = SentenceTransformer(model)
    assert [output.prompt_token_ids for output in outputs] == original.tokenizer(texts).input_ids
    found = torch.tensor([output.outputs.embedding for output in outputs])
    expected = torch.tensor(original.encode(texts, normalize_embeddings=True))
    assert (found - expected).norm(dim=1).max() < 0.06


@full
def test_a_real_vision_model(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder, file = downloaded(name), tmp_path / "model.gguf"
    llama_cpp.convert(
        (folder, file, "--outtype", "bf16"),
        (folder, tmp_path / "mmproj-f16.gguf", "--outtype", "f16", "--mmproj"),
    )
    processor, picture = (
        hf.AutoProcessor.from_pretrained(name, do_image_splitting=False),
        tiny_media.image(0),
    )
    processor.save_pretrained(reference := shutil.copytree(folder, tmp_path / "reference"))
    prompt = {
        "prompt": "<|im_start|>User:<image>What is this?<end_of_utterance>\nAssistant:",
        "multi_modal_data": {"image": picture},
    }
    with engine(file, mm_processor_kwargs={"do_image_splitting": False}, max_model_len=2048) as llm:
        assert_parity(llm, llm.generate(prompt, scored(48)), reference, [prompt])
