"""A GGUF file gives the token ids, end tokens and log-probabilities that it gives in llama.cpp."""

import math
import re

import pytest
import torch

from tests.engine import gguf_models, http, llama_cpp
from tests.engine.gguf_models import KNOWN, edited, start
from tests.engine.parity import LIMITS, random_prompts, scored

full = pytest.mark.full
converted = gguf_models.converted
QUICK = "llama", "gemma3_text"
PROMPTS = random_prompts([1, 2, 30, 150, 390])
TEXT = "It's 12345 o'clock,\n\n  d\u00e9j\u00e0 vu<|endoftext|> \u4f60\u597d</s>x"


def their_logprobs(server, prompt):
    # llama-server holds back half of a character, so a letter is forced. Its scores ignore that.
    options = {"n_predict": 1, "n_probs": 20, "logit_bias": [[65, 1000]], "cache_prompt": False}
    reply = http.post(server.url, "/completion", prompt=prompt["prompt_token_ids"], **options)
    (token,) = reply.json()["completion_probabilities"]
    return {top["id"]: top["logprob"] for top in token["top_logprobs"]}


def compare(name, file):
    with llama_cpp.server(file, *gguf_models.overrides(name)) as server:
        theirs = [their_logprobs(server, prompt) for prompt in PROMPTS]
        ids = http.post(server.url, "/tokenize", content=TEXT, add_special=True).json()["tokens"]
        ends = {*map(int, re.findall(r"EOG token += (\d+)", server.log.read_text()))}
    with start(name, file, skip_tokenizer_init=False, max_logprobs=-1) as llm:
        outputs = llm.generate(PROMPTS, scored(1, logprobs=-1), use_tqdm=False)
        assert llm.get_tokenizer().encode(TEXT) == ids
        assert {*llm.model_config.try_get_generation_config()["eos_token_id"]} == ends
    if name == "phimoe":  # llama.cpp has other norms and routing than its makers, whom we follow.
        return
    ours = [output.outputs[0].logprobs[0] for output in outputs]
    pairs = zip(ours, theirs, strict=True)
    gaps = torch.tensor([[own[n].logprob - top[n] for n in top] for own, top in pairs]).abs()
    print(f"{name} against llama.cpp: mean {gaps.mean():.5f}, worst {gaps.amax(1)}")
    mean, worst = LIMITS[torch.float32]
    assert gaps.mean() <= mean
    assert gaps.max() <= worst


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[full] * (name not in QUICK)) for name in KNOWN]
)
def test_an_architecture(converted, tmp_path, name):
    file = converted[name].root / "f32.gguf"
    if name in ("qwen3_5", "qwen3_5_text"):
        file = tmp_path / "unfused.gguf"
        llama_cpp.convert((converted[name].folder, file, "--outtype", "f32", "--no-mtp"))
    if name == "gemma3n_text":  # llama.cpp's variance divides by one less, which only we can undo.
        scales = [1.6448536 * (256 / 255) ** 0.5] * 10 + [-math.inf] * 12
        file = edited(file, tmp_path / "edited.gguf", {".activation_sparsity_scale": scales})
    if name == "qwen3_vl":  # conda-forge's build fails on text if the last layer takes images too.
        file = edited(file, tmp_path / "edited.gguf", {".n_deepstack_layers": 1})
    compare(name, file)


YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0}


@full
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3", {".rope.scale_linear": 2.0}),
        ("qwen3", {".rope.scaling.factor": 2.0}),
        ("qwen3", {".rope.scaling.factor": 2.0, ".rope.scaling.type": "none"}),
        ("qwen3", YARN),
        (
            "qwen3",
            YARN | {".rope.scaling.original_context_length": 100, ".rope.scaling.attn_factor": 1.2},
        ),
        ("ministral3", {".rope.scaling.yarn_log_multiplier": 0.5}),
        ("phi3", {".rope.scaling.attn_factor": 1.3}),
        ("gemma2", dict.fromkeys((".attn_logit_softcapping", ".final_logit_softcapping"))),
        ("gemma4_text", {".final_logit_softcapping": None}),
        ("gemma3_text", {".attention.sliding_window": None}),
        ("cohere2", {".attention.sliding_window": 24}),
        ("deepseek_v3", {".expert_gating_func": 1}),
    ],
    ids=str,
)
def test_keys_that_todays_converter_does_not_write(converted, tmp_path, name, keys):
    compare(name, edited(converted[name].root / "f32.gguf", tmp_path / "edited.gguf", keys))


@full
@pytest.mark.parametrize("pooling", [1, 2, 3])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_a_decoder_that_embeds_in_both_directions(converted, tmp_path, name, pooling):
    keys = {".attention.causal": False, ".pooling_type": pooling}
    file = edited(converted[name].root / "f32.gguf", tmp_path / "edited.gguf", keys)
    texts = ["The red cat sat", "The tax is due"]
    if pooling == 3:  # llama-server would reuse the first word's KV, which depends on what follows.
        texts[1] = "A tax is due"
    with llama_cpp.server(file, "--embeddings") as server:
        theirs = http.post(server.url, "/v1/embeddings", input=texts).json()["data"]
    with start(name, file, skip_tokenizer_init=False) as llm:
        ours = torch.tensor([output.outputs.embedding for output in llm.embed(texts)])
    assert (ours - torch.tensor([row["embedding"] for row in theirs])).norm(dim=1).max() < 0.002
