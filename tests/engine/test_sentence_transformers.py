"""A model that sentence-transformers saved gives what that library's `encode` and `predict` do."""

import json

import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules as st
from torch import nn
from vllm.config import PoolerConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.pooling_params import PoolingParams
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

import hijacks
from hw_plugin import Refusal
from hw_plugin.features.sentence_transformers import layers, pooler
from hw_plugin.layers import pooling
from tests.engine import http, tiny, tiny_media
from tests.engine.parity import TEXTS, engine
from tests.engine.servers import launch
from tests.engine.test_direct import embed
from tests.engine.test_pooling import EMBEDDER, RERANKER
from tests.engine.test_switches import without

WIDTH = 64
MODES = "max", "weightedmean", "cls", "mean_sqrt_len_tokens", "lasttoken", "mean"
PROMPTS = {"query": "Find this: ", "document": "A passage: ", "topic": "The topic of: "}
QUERY, DOCUMENTS = "What is the capital of France?", ["Paris is France's capital.", "", TEXTS[2]]
TRUNCATE = {"truncate_prompt_tokens": -1}
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}Answer:"


@pytest.fixture(autouse=True, scope="module")
def _hijacks():
    hijacks.install()


def transformer(folder, family="bert", kind=hf.AutoModel, template=None, **options):
    """Returns the first module, for a tiny random model."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    config = hf.AutoConfig.for_model(
        family, **sizes, **heads, vocab_size=260, max_position_embeddings=512, num_labels=1
    )
    torch.manual_seed(0)
    config.initializer_range = 0.1
    tiny.randomize(kind.from_config(config)).save_pretrained(base := folder / "base")
    tokenizer = tiny_media.tokenizer(ends_text=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(base)
    return st.Transformer(str(base), **options)


def saved(folder, *modules, kind=SentenceTransformer, **options):
    """Saves a model there, and returns it as the library opens it again."""
    kind(modules=modules, **options).save(str(folder), create_model_card=False)
    tiny.import_architecture(folder)
    return kind(str(folder))


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def close(found, expected, limit=1e-4):
    torch.testing.assert_close(torch.as_tensor(found), torch.tensor(expected), atol=limit, rtol=0)


def installed(folder, **options):
    """Returns vLLM's pooler with the saved modules, and its configuration, with no engine."""
    config = EngineArgs(str(folder), dtype="float32", **options).create_engine_config()
    model = nn.Module()
    with set_current_vllm_config(config):
        model.pooler = DispatchPooler.for_embedding(config.model_config.pooler_config)
    pooler.install(model, config.model_config)
    layers.load_weights(pooling.modules(model), config.model_config)
    return model.pooler, config.model_config


def pooled(folder, reference, **options):
    """Runs our pooler on the library's own token embeddings."""
    ours, config = installed(folder, **options)
    with torch.no_grad():
        rows = [reference[0](reference.preprocess([x]))["token_embeddings"][0] for x in TEXTS]
        lengths, params = torch.tensor([*map(len, rows)]), PoolingParams(task="embed")
        params.verify(config)
        states = [PoolingStates() for _ in rows]
        metadata = PoolingMetadata(lengths, None, None, [params] * len(rows), states)
        metadata.build_pooling_cursor(lengths.numpy(), lengths, torch.device("cpu"))
        return ours(torch.cat(rows), metadata)


def layer_norm(width):
    module = st.LayerNorm(width)
    for values in module.parameters():
        nn.init.normal_(values)
    return module


def head(width):
    return [
        st.Normalize(),
        st.Dense(width, 48, activation_function=nn.GELU(), use_residual=True),
        st.Dropout(),
        layer_norm(48),
        st.Dense(48, 48, bias=False, activation_function=nn.Softsign(), use_residual=True),
    ]


HEADS = {
    **{mode: (lambda mode=mode: [st.Pooling(WIDTH, mode)], None) for mode in MODES[:4]},
    "normalized first": (lambda: [st.Pooling(WIDTH), *head(WIDTH)], None),
    "truncated": (lambda: [st.Pooling(WIDTH), st.Normalize()], 20),
    "wide and truncated": (lambda: [st.Pooling(WIDTH, MODES), st.Normalize()], 100),
    "per token": (
        lambda: [st.Dense(WIDTH, 32, module_input_name="token_embeddings"), st.Pooling(32)],
        None,
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_what_follows_the_last_layer(tmp_path, name):
    modules, size = HEADS[name]
    reference = saved(tmp_path, transformer(tmp_path), *modules(), truncate_dim=size)
    close(pooled(tmp_path, reference), reference.encode(TEXTS))


def test_without_the_hijack_cls_is_pooled(tmp_path):
    reference = saved(tmp_path, transformer(tmp_path), st.Pooling(WIDTH, "max"))
    with without("sentence_transformers"):
        found = pooled(tmp_path, reference)
    reference[1].pooling_mode = "cls"
    close(found, reference.encode(TEXTS))


def test_an_older_files_flags_and_the_users_own_choice(tmp_path):
    saved(tmp_path, transformer(tmp_path), st.Pooling(WIDTH))
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    edit(tmp_path / "1_Pooling/config.json", lambda _: flags | {"word_embedding_dimension": WIDTH})
    expected = (reference := SentenceTransformer(str(tmp_path))).encode(TEXTS)
    unrelated = PoolerConfig(task="embed")
    for _ in range(2):  # vLLM fills this object in.
        close(pooled(tmp_path, reference, pooler_config=unrelated), expected)
    mean = PoolerConfig(seq_pooling_type="MEAN")
    close(pooled(tmp_path, reference, pooler_config=mean), expected[:, WIDTH:])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "the module LSTM"),
        ("modules.json", {"type": "custom.Dense"}, "the module custom.Dense"),
        ("modules.json", {"path": "1_Pooling"}, "pooling_mode of the module Dense"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median pooling"),
        ("2_Dense/config.json", {"activation_function": "os.abort"}, "activation os.abort"),
        ("2_Dense/config.json", {"module_output_name": "other"}, "writes other"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "reads token_emb"),
        ("2_Dense/config.json", {"use_residual": True}, "2_Dense lacks the weights"),
        ("sentence_bert_config.json", {"query_expansion": {"length": 8}}, "query_expansion"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "task fill-mask"),
    ],
)
def test_what_we_do_not_know_is_refused(tmp_path, file, change, message):
    saved(tmp_path, transformer(tmp_path), st.Pooling(WIDTH), st.Dense(WIDTH, 8))
    edit(tmp_path / file, lambda x: x | change if isinstance(x, dict) else [*x[:2], x[2] | change])
    with pytest.raises(Refusal, match=message):
        installed(tmp_path)


def test_a_server_uses_the_prompts_the_length_and_the_similarity(tmp_path):
    first = SentenceTransformer(EMBEDDER)[0]
    first.max_seq_length, first.query_length = 40, 9
    modes = st.Pooling(384, MODES, include_prompt=False)
    options = {"default_prompt_name": "topic", "similarity_fn_name": "dot", "truncate_dim": 32}
    modules = first, modes, *head(384 * len(MODES)), st.Normalize()
    reference = saved(tmp_path, *modules, prompts=PROMPTS, **options)
    with launch(str(tmp_path), "--dtype", "float32") as server:
        server.wait_until_healthy()

        def post(route, **body):
            reply = http.post(server.url, route, **body)
            assert reply.ok, reply.text
            return reply.json()

        def vectors(texts, **body):
            found = post("/v1/embeddings", input=texts, truncate_prompt_tokens=-1, **body)
            return [each["embedding"] for each in found["data"]]

        texts = [*TEXTS, ""]
        close(together := vectors(texts), reference.encode(texts))
        assert [vectors(text)[0] for text in texts] == together
        close(vectors(texts, dimensions=8), reference.encode(texts, truncate_dim=8))
        close(vectors(texts, input_type="document"), reference.encode_document(texts))
        cohere = post("/v2/embed", texts=texts, input_type="query")["embeddings"]["float"]
        close(cohere, reference.encode_query(texts))
        refusal = http.post(server.url, "/v1/embeddings", input="a", input_type="other")
        assert refusal.status_code == 400
        assert "document, query, topic" in refusal.text
        sides = reference.encode_query([QUERY]), reference.encode_document(DOCUMENTS)
        scores = post("/score", queries=QUERY, documents=DOCUMENTS)["data"]
        close([each["score"] for each in scores], reference.similarity(*sides)[0].numpy())


def test_a_decoder_with_a_chat_template_and_weighted_pooling(tmp_path):
    first = transformer(tmp_path, "qwen3", template=CHAT, max_seq_length=100)
    options = {"prompts": PROMPTS, "default_prompt_name": "topic"}
    reference = saved(
        tmp_path, first, st.Pooling(WIDTH, "weightedmean"), st.Dense(WIDTH, 8), **options
    )
    with engine(tmp_path, dtype="float32") as llm:
        for _ in range(2):  # The prefix cache must not hide tokens from the pooling.
            found = embed(llm, TEXTS, tokenization_kwargs=TRUNCATE)
            close(found, reference.encode(TEXTS))
        sides = reference.encode_query([QUERY]), reference.encode_document(DOCUMENTS[:2])
        close(scores_of(llm, DOCUMENTS[:2]), reference.similarity(*sides)[0].numpy())
        nn.init.normal_(reference[2].linear.bias)
        reference.save(str(tmp_path), create_model_card=False)
        llm.collective_rpc("reload_weights")
        close(embed(llm, TEXTS[:1]), reference.encode(TEXTS[:1]))


def scores_of(llm, documents):
    return [x.outputs.score for x in llm.score(QUERY, documents, tokenization_kwargs=TRUNCATE)]


def published(folder):
    return [*CrossEncoder(RERANKER)]


def of_modules(folder):
    last = st.Dense(48, 1, activation_function=None, module_output_name="scores")
    return [transformer(folder, template=CHAT), st.Pooling(WIDTH, "max"), *head(WIDTH), last]


def with_a_template(folder):
    kind, task = hf.AutoModelForSequenceClassification, "sequence-classification"
    return [transformer(folder, "bert", kind, CHAT, transformer_task=task)]


@pytest.mark.parametrize("modules", [published, of_modules, with_a_template])
def test_a_reranker_with_a_prompt_an_activation_and_an_empty_document(tmp_path, modules):
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "activation_fn": nn.Softsign()}
    reference = saved(tmp_path, *modules(tmp_path), kind=CrossEncoder, **options)
    with engine(tmp_path, dtype="float32") as llm:
        documents = [*DOCUMENTS, "word " * 600]
        close(scores_of(llm, documents), reference.predict([(QUERY, x) for x in documents]))
