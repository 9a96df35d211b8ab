"""The embedders, rerankers and classifiers that people download, against their own libraries."""

import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests import support
from tests.engine import http
from tests.engine.parity import TEXTS, engine, graph_breaks, graph_steps
from tests.engine.servers import launch

full = pytest.mark.full
SAMPLES = [*TEXTS, "Déjà vu: 你好,  WORLD!", TEXTS[-1] * 2, "a"]
NER = "dslim/bert-base-NER"


def assert_replayed(llm):
    assert graph_steps(llm)["eager"] == 1  # The warm-up.
    assert graph_breaks(llm) == []


def embedded(llm):
    found = torch.tensor([output.outputs.embedding for output in llm.embed(SAMPLES)])
    assert_replayed(llm)
    return found


def assert_near(found, expected, cosine=0.999):
    """A distance, unlike a cosine, also sees a wrong length."""
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() <= (2 - 2 * cosine) ** 0.5


@full
@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("sentence-transformers/all-mpnet-base-v2", None),
        ("sentence-transformers/all-mpnet-base-v2", "hw_int8"),
        ("intfloat/e5-small-v2", None),
        ("intfloat/e5-small-v2", "hw_int8"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", None),
    ],
)
def test_an_embedder(name, quantization):
    expected = torch.tensor(SentenceTransformer(name).encode(SAMPLES))
    with engine(name, quantization=quantization) as llm:
        assert_near(embedded(llm), expected, 0.997 if quantization else 0.999)
    support.matched(llm.llm_engine.vllm_config)


@full
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
    ],
)
@torch.no_grad()
def test_a_masked_language_model_embeds(name):
    batch = hf.AutoTokenizer.from_pretrained(name)(SAMPLES, padding=True, return_tensors="pt")
    expected = hf.AutoModel.from_pretrained(name)(**batch).last_hidden_state[:, 0]
    with engine(name) as llm:
        assert llm.model_config.max_model_len == 512
        # Their first tokens differ little between texts, so the limit is tight.
        assert_near(embedded(llm), torch.nn.functional.normalize(expected), 0.99999)
    support.matched(llm.llm_engine.vllm_config)


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        pytest.param("cross-encoder/nli-deberta-v3-xsmall", marks=full),
    ],
)
def test_a_classifier(name):
    texts = [*SAMPLES, "It was neither good nor bad.", "A dull film."]
    theirs = hf.pipeline("text-classification", name, top_k=None)(texts)
    with engine(name) as llm:
        labels, outputs = llm.model_config.hf_config.id2label, llm.classify(texts)
        assert_replayed(llm)
    for output, expected in zip(outputs, theirs, strict=True):
        found = dict(zip(labels.values(), output.outputs.probs, strict=True))
        assert found == pytest.approx({x["label"]: x["score"] for x in expected}, abs=0.005)
    support.matched(llm.llm_engine.vllm_config)


@full
@pytest.mark.parametrize("quantization", [None, "hw_int8"])
def test_a_deberta_reranker(quantization):
    name, query = "mixedbread-ai/mxbai-rerank-xsmall-v1", "What is the capital of France?"
    documents = ["Paris is France's capital.", "Lyon is in France.", *SAMPLES, TEXTS[-1] * 5]
    original = CrossEncoder(name, model_kwargs={"dtype": torch.float32})
    expected = original.predict([(query, document) for document in documents]).tolist()
    with engine(name, quantization=quantization) as llm:
        found = [output.outputs.score for output in llm.score(query, documents)]
        assert_replayed(llm)
    assert found == pytest.approx(expected, abs=0.05 if quantization else 0.005)
    support.matched(llm.llm_engine.vllm_config)


NEWS = "  Zoë Wolfgang 🙂 flew from New York to Berlin for Siemens."


def assert_labelled(tokens, expected):
    assert [(x["token"], x["label"], x["start"], x["end"]) for x in tokens[1:-1]] == [
        (x["word"], x["entity"], x["start"], x["end"]) for x in expected
    ]
    assert [x["score"] for x in tokens[1:-1]] == pytest.approx(
        [x["score"] for x in expected], abs=0.01
    )
    assert [(x["token"], x["start"]) for x in (tokens[0], tokens[-1])] == [
        ("[CLS]", None),
        ("[SEP]", None),
    ]


@full
def test_named_entities():
    expected = hf.pipeline("ner", NER, ignore_labels=[])(NEWS)
    for token in expected:  # The pipeline shows the text where the tokenizer does not know it.
        token["word"] = token["word"].replace("🙂", "[UNK]")
    assert {"B-PER", "I-LOC", "B-ORG"} <= {token["entity"] for token in expected}
    with engine(NER) as llm:
        (output,) = llm.encode(NEWS, pooling_task="token_classify")
        assert_labelled(output.outputs.tokens, expected)
        assert_replayed(llm)
    support.matched(llm.llm_engine.vllm_config)
    with launch(NER) as server:
        server.wait_until_healthy()

        def tokens(**body):
            return [x["tokens"] for x in http.post(server.url, "/pooling", **body).json()["data"]]

        assert_labelled(tokens(input=["Hi", NEWS])[1], expected)
        for side, kept in ("right", expected[:4]), ("left", expected[-4:]):
            (cut,) = tokens(input=NEWS, truncate_prompt_tokens=6, truncation_side=side)
            starts = [token["start"] for token in cut if token["start"] is not None]
            assert {token["start"] for token in kept} <= {*starts}
            assert all(
                NEWS[x["start"] : x["end"]] in (x["token"].lstrip("#"), "🙂", NEWS) for x in cut
            )
        (bare,) = tokens(input="New York", add_special_tokens=False)
        assert [(token["start"], token["end"]) for token in bare] == [(0, 3), (4, 8)]
        (of_ids,) = tokens(input=output.prompt_token_ids)
        assert [x["label"] for x in of_ids] == [x["label"] for x in output.outputs.tokens]


@full
def test_without_the_hijack_tokens_have_no_labels():
    with launch(NER, env={"HW_PLUGIN_HIJACK_TOKEN_LABELS": "off"}) as server:
        server.wait_until_healthy()
        assert "tokens" not in http.post(server.url, "/pooling", input=NEWS).json()["data"][0]
