"""Encoders, with attention in both directions over packed sequences."""

import inspect

import pytest
import torch
import vllm.config
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from vllm.engine.arg_utils import EngineArgs

from hw_plugin.native import library
from tests import support
from tests.engine.parity import TEXTS, engine, graph_breaks, graph_steps
from tests.engine.test_quantization import quantize

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("isa", "model", "asked", "expected"),
    [
        ("avx512_bf16", EMBEDDER, "auto", torch.bfloat16),
        ("avx512_bf16", EMBEDDER, "float16", torch.float16),
        ("avx512_bf16", RERANKER, "auto", torch.float32),
        ("avx512_bf16", "openai-community/gpt2", "auto", torch.float32),
        ("avx2", EMBEDDER, "auto", torch.float32),
    ],
)
def test_the_default_type(monkeypatch, isa, model, asked, expected):
    monkeypatch.setattr(library, "chosen_isa", lambda: isa)
    config = EngineArgs(model, dtype=asked, runner="pooling").create_model_config()
    assert config.dtype == expected
    unpatched = inspect.unwrap(vllm.config.model._get_and_verify_dtype)
    assert unpatched(model, config.hf_config, asked, is_pooling_model=True) == torch.float16


# A distance, unlike a cosine, also sees a missing normalisation. 0.045 is a cosine of 0.999, and
# 0.063 one of 0.998.
@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"dtype": "bfloat16"}, 0.045),
        pytest.param({"dtype": "float16"}, 0.01, marks=pytest.mark.full),
        pytest.param(
            {"dtype": "float32", "quantization": "hw_int8"}, 0.063, marks=pytest.mark.full
        ),
    ],
    ids=["bfloat16", "float16", "hw_int8"],
)
@torch.no_grad()
def test_embeddings_of_mixed_lengths(options, limit):
    texts = [*TEXTS, TEXTS[-1] * 4, "a"]
    batch = AutoTokenizer.from_pretrained(EMBEDDER)(texts, padding=True, return_tensors="pt")
    hidden = AutoModel.from_pretrained(EMBEDDER)(**batch).last_hidden_state
    expected = (hidden * batch["attention_mask"][..., None]).sum(1)
    with engine(EMBEDDER, **options) as llm:
        found = torch.tensor([output.outputs.embedding for output in llm.embed(texts)])
        assert graph_steps(llm)["eager"] == 1  # The warm-up.
        assert graph_breaks(llm) == []
    distance = (found - torch.nn.functional.normalize(expected)).norm(dim=1).max()
    assert distance <= limit
    support.matched(llm.llm_engine.vllm_config)


@torch.no_grad()
def test_a_cross_encoder_scores_pairs():
    query, passages = "What is the capital of France?", ["Paris is France's capital.", *TEXTS]
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    batch = tokenizer([query] * len(passages), passages, padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(RERANKER)(**batch).logits[:, 0]
    with engine(RERANKER) as llm:
        found = torch.tensor([output.outputs.score for output in llm.score(query, passages)])
        assert graph_steps(llm)["eager"] == 1
        assert graph_breaks(llm) == []
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
    support.matched(llm.llm_engine.vllm_config)


@pytest.mark.full
def test_a_saved_embedder_has_the_bits_of_quantizing_at_load(tmp_path):
    def embeddings(model, **options):
        with engine(model, **options) as llm:
            return [output.outputs.embedding for output in llm.embed(TEXTS)]

    quantize(EMBEDDER, tmp_path / "saved", "hw_int8")
    assert embeddings(tmp_path / "saved") == embeddings(EMBEDDER, quantization="hw_int8")
