"""Gemma 4's assistant, EAGLE-3 and DFlash, from checkpoints and from GGUF files."""

import pytest
import torch
import transformers as hf
from vllm import EngineArgs

from hw_plugin import Refusal
from hw_plugin.features.speculation.worker import Speculation
from hw_plugin.formats.gguf import engine_args
from tests.engine import drafters, gguf_models, heads, llama_cpp, ollama, tiny
from tests.engine import test_families as families
from tests.engine.drafting import ALWAYS, drafts_of, share_right, switched
from tests.engine.parity import bits, on_runner, random_prompts
from tests.engine.test_mtp import has_a_head
from tests.engine.test_speculation import accepted_share, mixed_requests

full = pytest.mark.full
TARGETS = {"eagle3": "llama", "dflash": "qwen3", "assistant": "gemma4_text"}


def naming(kind, head):
    if kind == "assistant":
        return ALWAYS
    chosen = {"method": kind, "model": str(head), "num_speculative_tokens": 3}
    return ALWAYS | {"speculative_config": chosen}


def replays(llm):
    steps = on_runner(llm, lambda runner: {**runner.find(Speculation).draft_network.graphs.steps})
    return steps["eager"] == 1 < steps["replayed"]


@full
@pytest.mark.parametrize("kind", TARGETS)
def test_a_trained_drafter_is_nearly_always_right(tmp_path, kind, monkeypatch):
    model, head = getattr(drafters, kind)(tmp_path)
    depth = 3 if kind == "dflash" else 2
    for options in ({}, {"tensor_parallel_size": 2, "dtype": "bfloat16"}):
        with tiny.start(model, **naming(kind, head) | options) as llm:
            assert share_right(llm, depth) > 0.85 and replays(llm)
    files = tmp_path / "model.gguf", tmp_path / f"model-{kind}-Q8_0.gguf"
    more = () if kind == "assistant" else ("--target-model-dir", model)
    llama_cpp.convert(
        (model, files[0], "--outtype", "q8_0"), (head, files[1], "--outtype", "q8_0", *more)
    )
    with gguf_models.start(TARGETS[kind], files[0], **naming(kind, files[1])) as llm:
        assert share_right(llm, depth) > 0.85 and replays(llm)
    with pytest.raises(Refusal, match="only drafts for another model"):
        engine_args.use_folders(EngineArgs(str(files[1])))
    layers = dict(zip(("model", "draft"), (file.read_bytes() for file in files), strict=True))
    ollama.add(tmp_path / "store", "registry.ollama.ai/library/tiny/latest", **layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    with gguf_models.start(TARGETS[kind], "ollama:tiny", **ALWAYS) as llm:
        assert share_right(llm, depth) > 0.85


@pytest.mark.parametrize("kind", ["assistant", "dflash"])
def test_the_answers_are_the_same(tmp_path, kind):
    (model, head), name, results = getattr(drafters, kind)(tmp_path, steps=0), TARGETS[kind], []
    for options in (None, naming(kind, head)):
        with switched(options), families.start(name, model, **options or {}) as llm:
            asked = mixed_requests(name)
            results.append([*map(bits, families.run(llm, asked) + families.run(llm, asked[:1]))])
            assert not options or (accepted_share(llm) < 1 and replays(llm))
    assert results[0] == results[1]


@full
def test_a_drafter_that_is_damaged_or_made_for_another_model_is_left_out(tmp_path, monkeypatch):
    model, head = drafters.dflash(tmp_path, steps=0)
    file, drafter = tmp_path / "model.gguf", tmp_path / "head.gguf"
    llama_cpp.convert((model, file), (head, drafter, "--target-model-dir", model))
    gguf_models.edited(
        file, tmp_path / "mtp-damaged.gguf", {".block_count": "four", "general.name": 1}
    )
    deeper = gguf_models.edited(drafter, tmp_path / "blob", {".target_layers": [1, 2, 30]})
    layers = {"model": file.read_bytes(), "draft": deeper.read_bytes()}
    ollama.add(tmp_path / "store", "registry.ollama.ai/library/tiny/latest", **layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    for name in (file, "ollama:tiny"):
        with gguf_models.start("qwen3", name, **ALWAYS) as llm:
            assert not has_a_head(llm) and llm.generate(random_prompts([40]), use_tqdm=False)


@full
def test_dflash_with_a_window_drafts_for_a_hybrid_in_ollamas_store(tmp_path, monkeypatch):
    name, (_, head) = "qwen3_5_text", drafters.dflash(tmp_path, steps=0)
    model, settings = heads.untrained(name, tmp_path / "hybrid", **drafters.SMALL)
    model = heads.store(model, tmp_path / "hybrid", settings)
    file, drafter = tmp_path / "model.gguf", tmp_path / "head.gguf"
    llama_cpp.convert((head, drafter, "--target-model-dir", model), (model, file, "--no-mtp"))
    window = {".attention.sliding_window": 40, ".attention.sliding_window_pattern": [True, False]}
    drafter = gguf_models.edited(drafter, tmp_path / "blob", window)
    layers = {"model": file.read_bytes(), "draft": drafter.read_bytes()}
    ollama.add(tmp_path / "store", "registry.ollama.ai/library/tiny/latest", **layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    results = []
    for speculation in (None, True):
        with switched(speculation), gguf_models.start(name, "ollama:tiny", **ALWAYS) as llm:
            results.append([*map(bits, families.run(llm, mixed_requests(name)))])
            assert not speculation or replays(llm)
    assert results[0] == results[1]


@full
def test_the_assistant_drafts_what_it_does_in_transformers(tmp_path):
    """With every centroid in use, since we choose the rows of its LM head in another way."""
    centroids = {
        "use_ordered_embeddings": True,
        "num_centroids": 7,
        "centroid_intermediate_top_k": 7,
    }
    folders = drafters.assistant(tmp_path, steps=0, **centroids)
    model, head = map(hf.AutoModelForCausalLM.from_pretrained, folders)
    prompts = [own["prompt_token_ids"] for own in random_prompts([3, 4, 5, 6, 9, 12, 15, 16])]
    with tiny.start(folders[0], **ALWAYS) as llm:
        found = drafts_of(llm, prompts, 8)
    assert sum(len(drafts) for _, drafts, _ in found) > 20
    for text, drafts, _ in found:
        tokens = torch.tensor([text + drafts])
        known = tokens[:, : len(text) - 1]
        output = model(known, output_hidden_states=True, return_shared_kv_states=True)
        logits = drafters.assistant_logits(model, head, output, tokens, len(drafts))
        assert drafts == [int(row.argmax()) for row in logits]


@full
def test_a_drafter_that_reads_part_of_a_large_vocabulary(tmp_path):
    folder = heads.save("qwen3_5_text", tmp_path, modules=1)

    def use_ranges(runner):
        runner.find(Speculation).drafter.vocabulary.is_used = True

    with tiny.start(folder, **ALWAYS) as llm:
        on_runner(llm, use_ranges)
        found = drafts_of(llm, heads.sentences(24, 2).tolist(), 7)
        low = drafts_of(llm, [[3, 4, 5, 6, 7]], 7, allowed_token_ids=[*range(3, 36)])
        drafted = [token for _, drafts, _ in low for token in drafts]
    # A slice has 9 of these 259 tokens, and four are always read. The head knows only the words.
    assert sum(drafts[0] == rest[0] for _, drafts, rest in found) > 0.8 * len(found)
    assert drafted and max(drafted) < 36 < heads.FIRST
