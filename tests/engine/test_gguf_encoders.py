"""Embedders and rerankers that llama.cpp's converter has written, against their originals."""

import json
import shutil

import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from vllm.engine.arg_utils import EngineArgs

import hijacks
from hw_plugin import Refusal
from tests import support
from tests.engine import llama_cpp, test_embedders, tiny, tiny_media
from tests.engine.gguf_models import edited
from tests.engine.parity import TEXTS, engine, graph_breaks
from tests.engine.test_embedders import DOCUMENTS, GEMMA, NOMIC, SIZES
from tests.engine.test_gguf import downloaded
from tests.engine.test_pooling import EMBEDDER, RERANKER

pytestmark = pytest.mark.full
SAMPLES = [*TEXTS[:3], "Déjà vu: 你好,  WORLD!"]


def converted(folder, *options, kind="f32"):
    llama_cpp.convert((folder, file := folder.parent / "model.gguf", "--outtype", kind, *options))
    return file


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_embedder(folder, config, tokenizer, *more):
    torch.manual_seed(0)
    tiny.randomize(hf.AutoModel.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    steps = modules.Transformer(str(folder)), modules.Pooling(config.hidden_size, "mean")
    (model := SentenceTransformer(modules=[*steps, *more])).save(str(folder))
    pooling = {"word_embedding_dimension": config.hidden_size, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return torch.tensor(model.encode(SAMPLES, normalize_embeddings=True))


def assert_embeds(file, expected, limit):
    with engine(file) as llm:
        found = torch.tensor([output.outputs.embedding for output in llm.embed(SAMPLES)])
        assert graph_breaks(llm) == []
    assert (found - expected).norm(dim=1).max() < limit
    support.matched(llm.llm_engine.vllm_config)


KINDS = pytest.mark.parametrize(("kind", "limit"), [("f32", 1e-4), ("q8_0", 0.06)])


@KINDS
def test_nomic(tmp_path, kind, limit):
    tokenizer = hf.AutoTokenizer.from_pretrained(EMBEDDER)
    config = hf.NomicBertConfig(**SIZES | NOMIC | {"vocab_size": len(tokenizer)})
    expected = save_embedder(folder := tmp_path / "model", config, tokenizer)
    # The converter asks for what Nomic's own config.json has.
    published = {"n_positions": 8192, "causal": False, "prenorm": False, "rotary_emb_fraction": 1.0}
    change_config(folder, **published, n_head=4, rotary_emb_base=1000)
    assert_embeds(converted(folder, kind=kind), expected, limit)


@KINDS
def test_embedding_gemma(tmp_path, kind, limit):
    config = hf.Gemma3TextConfig(**SIZES | GEMMA | GEMMA_AS_PUBLISHED)
    dense = (
        modules.Dense(*sizes, False, torch.nn.Identity()) for sizes in ((128, 256), (256, 128))
    )
    folder = tmp_path / "model"
    expected = save_embedder(folder, config, tiny_media.tokenizer("a1", "a2"), *dense)
    file = converted(folder, "--sentence-transformers-dense-modules", kind=kind)
    assert_embeds(file, expected, limit)


GEMMA_AS_PUBLISHED = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "query_pre_attn_scalar": GEMMA["head_dim"],
}


@torch.no_grad()
def test_an_xlm_roberta_reranker(tmp_path):
    original = downloaded("FacebookAI/xlm-roberta-base")
    sizes = SIZES | {"vocab_size": 250_002, "type_vocab_size": 1, "num_labels": 1}
    torch.manual_seed(0)
    model = tiny.randomize(
        hf.XLMRobertaForSequenceClassification(hf.XLMRobertaConfig(**sizes))
    ).eval()
    model.save_pretrained(folder := tmp_path / "model")
    (tokenizer := hf.AutoTokenizer.from_pretrained(original)).save_pretrained(folder)
    shutil.copy(f"{original}/sentencepiece.bpe.model", folder)
    pairs = [tokenizer("Which city?", text, return_tensors="pt") for text in SAMPLES]
    with engine(converted(folder)) as llm:
        outputs = llm.score("Which city?", SAMPLES)
    assert [x.prompt_token_ids for x in outputs] == [pair.input_ids[0].tolist() for pair in pairs]
    expected = [float(model(**pair).logits.sigmoid()) for pair in pairs]
    assert [x.outputs.score for x in outputs] == pytest.approx(expected, abs=1e-4)


def test_a_reranker_whose_head_the_converter_cut_is_refused(tmp_path):
    file = converted(shutil.copytree(downloaded(RERANKER), tmp_path / "model"))
    hijacks.install()
    with pytest.raises(Refusal, match="left out the first of its head's two layers"):
        EngineArgs(str(file)).create_model_config()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("folder_name", ["Qwen3-Reranker-0.6B", "as-older-converters-saw-it"])
def test_qwen3s_reranker(tmp_path, folder_name, tied):
    score = test_embedders.qwen3_reranker(folder := tmp_path / folder_name, tied)
    file = converted(folder, kind="q8_0")
    if "Reranker" not in folder_name:
        file = edited(file, tmp_path / "named.gguf", {"general.name": "Qwen3 Reranker 0.6B"})
    with engine(file) as llm:
        assert test_embedders.scores(llm) == pytest.approx([*map(score, DOCUMENTS)], abs=0.03)
