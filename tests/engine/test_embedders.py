"""Each family of embedder and reranker: right, replayed, and bit-identical in any batch."""

import subprocess
import sys

import pytest
import torch
import transformers as hf
from vllm import PoolingParams
from vllm.config import ModelConfig, PoolerConfig
from vllm.engine.arg_utils import EngineArgs

import hijacks
from hw_plugin import Refusal
from hw_plugin.models import deberta
from tests import support
from tests.engine import tiny, tiny_media
from tests.engine.parity import engine, graph_breaks, graph_steps, on_runner, random_prompts

SIZES = tiny.WHOLE_GROUPS | {
    "vocab_size": 260,
    "num_hidden_layers": 3,
    "max_position_embeddings": 200,
    "pad_token_id": 1,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
MODERN = {"local_attention": 16, "global_attn_every_n_layers": 2}
# vLLM reads the names that published checkpoints have beside transformers' own.
NOMIC = {
    "activation_function": "swiglu",
    **dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"), False),
    "rotary_emb_scale_base": None,
    "rotary_emb_interleaved": False,
    "layer_norm_epsilon": 1e-12,
    "n_inner": SIZES["intermediate_size"],
    "n_embd": SIZES["hidden_size"],
    "n_layer": SIZES["num_hidden_layers"],
}
GEMMA = GROUPED | {
    "use_bidirectional_attention": True,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
DISTILLED = {"dim": 128, "hidden_dim": 256, "n_layers": 3, "n_heads": 4}
DEBERTA_3 = {
    "relative_attention": True,
    "position_buckets": 32,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "position_biased_input": False,
    "pooler_hidden_size": SIZES["hidden_size"],
}
DEBERTA_2 = DEBERTA_3 | {"conv_kernel_size": 3, "conv_act": "gelu", "type_vocab_size": 2}
# By transformers' model type: how it pools, unless it reranks, and what its configuration needs.
FAMILIES = {
    "bert": ("MEAN", {}),
    "bert-reranker": (None, {}),
    "xlm-roberta": ("CLS", {}),
    "xlm-roberta-reranker": (None, {}),
    "mpnet": ("MEAN", {}),
    "mpnet-reranker": (None, {}),
    "distilbert": ("MEAN", DISTILLED),
    "distilbert-reranker": (None, DISTILLED),
    "deberta-v2": ("MEAN", DEBERTA_2),
    "deberta-v2-reranker": (None, DEBERTA_3),
    "modernbert": ("MEAN", MODERN),
    "modernbert-reranker": (None, MODERN),
    "nomic_bert": ("MEAN", NOMIC),
    "gte": ("CLS", {}),
    "gemma3_text": ("MEAN", GEMMA),
    "qwen3": ("LAST", GROUPED),
    "qwen3-reranker": (None, GROUPED),
}
QUICK = "bert", "modernbert-reranker", "mpnet", "deberta-v2-reranker"
# Together they are enough tokens for the threads to take a tile each through a layer.
PROMPTS = random_prompts([1, 2, 7, 40, 150, 97, 33, 160, 120, 64, 131, 12])


def build(name, folder):
    pooling, own = FAMILIES[name]
    config = hf.AutoConfig.for_model(name.removesuffix("-reranker"), **SIZES | own, num_labels=1)
    kind = hf.AutoModel if pooling else hf.AutoModelForSequenceClassification
    torch.manual_seed(0)
    tiny.randomize(kind.from_config(config)).save_pretrained(folder)
    tiny_media.tokenizer().save_pretrained(folder)
    return kind.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def expected_of(model, pooling, prompt):
    output = model(torch.tensor([prompt["prompt_token_ids"]]))[0][0]
    if not pooling:
        return output.sigmoid()
    pooled = {"MEAN": output.mean(0), "CLS": output[0], "LAST": output[-1]}[pooling]
    return pooled / pooled.norm()


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        pytest.param(name, method, marks=() if name in QUICK and not method else pytest.mark.full)
        for name in FAMILIES
        for method in (None, "hw_int8")
    ],
)
def test_family(tmp_path, name, quantization):
    model, (pooling, _) = build(name, tmp_path), FAMILIES[name]
    options = {
        "runner": "pooling",
        "skip_tokenizer_init": False,
        "pooler_config": pooling and PoolerConfig(seq_pooling_type=pooling),
        "quantization": quantization,
        "max_num_seqs": 16,
        "max_num_batched_tokens": 1024,
        "enable_prefix_caching": False,
    }
    with tiny.start(tmp_path, **options) as llm:

        def run(prompts):
            task = "embed" if pooling else "classify"
            outputs = llm.encode(prompts, pooling_task=task, use_tqdm=False)
            return torch.stack([output.outputs.data for output in outputs])

        alone = torch.cat([run([prompt]) for prompt in PROMPTS])
        assert torch.equal(run(PROMPTS * 3), alone.repeat(3, 1))
        assert graph_steps(llm)["eager"] == 1  # The warm-up.
        assert graph_breaks(llm) == []
        on_runner(llm, lambda runner: runner.graphs.clear())
        assert torch.equal(run(PROMPTS), alone)
    expected = torch.stack([expected_of(model, pooling, prompt) for prompt in PROMPTS])
    # Between unit vectors, 0.063 is a cosine of 0.998.
    assert (alone - expected).norm(dim=1).max() <= (0.063 if quantization else 1e-4)
    support.matched(llm.llm_engine.vllm_config)


def embeddings(llm):
    return torch.tensor([x.outputs.embedding for x in llm.embed(PROMPTS[:6], use_tqdm=False)])


MEAN = {"runner": "pooling", "skip_tokenizer_init": False, "max_num_batched_tokens": 1024}


@pytest.mark.full
@pytest.mark.parametrize("name", ["mpnet", "deberta-v2"])
def test_relative_positions_on_two_ranks_and_after_sleep_and_a_reload(tmp_path, name):
    model, pooler = build(name, tmp_path), PoolerConfig(seq_pooling_type="MEAN")
    options = MEAN | {"tensor_parallel_size": 2, "enable_sleep_mode": True}
    with tiny.start(tmp_path, pooler_config=pooler, **options) as llm:
        before = embeddings(llm)
        llm.sleep()
        llm.wake_up()
        assert torch.equal(embeddings(llm), before)
        expected = torch.stack([expected_of(model, "MEAN", prompt) for prompt in PROMPTS[:6]])
        assert (before - expected).norm(dim=1).max() <= 1e-4
        for parameter in model.parameters():
            parameter.data *= 1.2
        model.save_pretrained(tmp_path)
        llm.collective_rpc("reload_weights")
        expected = torch.stack([expected_of(model, "MEAN", prompt) for prompt in PROMPTS[:6]])
        assert (embeddings(llm) - expected).norm(dim=1).max() <= 1e-4
    support.matched(llm.llm_engine.vllm_config)


@pytest.mark.full
@pytest.mark.parametrize("name", ["mpnet", "distilbert", "deberta-v2"])
@torch.no_grad()
def test_a_token_classifier(tmp_path, name):
    config = hf.AutoConfig.for_model(name, **SIZES | FAMILIES[name][1], num_labels=5)
    torch.manual_seed(0)
    model = tiny.randomize(hf.AutoModelForTokenClassification.from_config(config)).eval()
    model.save_pretrained(tmp_path)
    tiny_media.tokenizer().save_pretrained(tmp_path)
    with tiny.start(tmp_path, **MEAN) as llm:
        outputs = llm.encode(PROMPTS[:5], pooling_task="token_classify", use_tqdm=False)
    for prompt, output in zip(PROMPTS, outputs, strict=False):
        expected = model(torch.tensor([prompt["prompt_token_ids"]])).logits[0].softmax(-1)
        torch.testing.assert_close(output.outputs.data, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["mpnet", "xlm-roberta"])
def test_the_context_ends_where_the_table_of_positions_does(tmp_path, name):
    build(name, tmp_path)
    hijacks.install()
    config = EngineArgs(str(tmp_path), runner="pooling").create_engine_config()
    assert config.model_config.max_model_len == SIZES["max_position_embeddings"] - 2


def test_a_deberta_that_we_cannot_run_is_refused():
    config = hf.DebertaV2Config(**DEBERTA_3 | {"share_att_key": False})
    with pytest.raises(Refusal, match="share_att_key = False"):
        deberta._check(config)


QUERY, DOCUMENTS = "Who?", ["Nobody at all.", "She did {it}.", "a"]


def qwen3_reranker(folder, tied):
    """As it is published: a generator. Returns its scores, as its model card works them out."""
    tokenizer = tiny_media.tokenizer("yes", "no")
    sizes = SIZES | GROUPED | {"max_position_embeddings": 400, "tie_word_embeddings": tied}
    torch.manual_seed(0)
    model = tiny.randomize(hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes))).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def score(
        document, task="Given a web search query, retrieve relevant passages that answer the query"
    ):
        text = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the "
            'Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            f"<|im_end|>\n<|im_start|>user\n<Instruct>: {task}\n<Query>: {QUERY}\n<Document>: "
            f"{document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        logits = model(torch.tensor([tokenizer(text).input_ids])).logits[0, -1]
        return float(logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1])

    return score


def scores(llm, **options):
    return [x.outputs.score for x in llm.score(QUERY, DOCUMENTS, use_tqdm=False, **options)]


@pytest.mark.parametrize(
    ("tied", "quantization"),
    [
        (True, None),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [(False, None), (True, "hw_int8"), (False, "hw_int8")]
        ),
    ],
)
def test_qwen3s_reranker_as_published(tmp_path, tied, quantization):
    score = qwen3_reranker(folder := tmp_path / "Qwen3-Reranker-0.6B", tied)
    limit = 0.03 if quantization else 1e-4
    with engine(folder, dtype="float32", quantization=quantization) as llm:
        assert scores(llm) == pytest.approx([*map(score, DOCUMENTS)], abs=limit)
        params = PoolingParams(extra_kwargs={"chat_template_kwargs": {"instruction": "Find it"}})
        expected = [score(document, "Find it") for document in DOCUMENTS]
        assert scores(llm, pooling_params=params) == pytest.approx(expected, abs=limit)
        # Truncating shortens the document, and keeps the prompt's end. A token here is a byte.
        (whole,) = llm.score(QUERY, "Nobody", use_tqdm=False)
        cut = {"truncate_prompt_tokens": len(whole.prompt_token_ids)}
        (truncated,) = llm.score(QUERY, "Nobody at all." * 9, tokenization_kwargs=cut)
        assert truncated.prompt_token_ids == whole.prompt_token_ids
    support.matched(llm.llm_engine.vllm_config)


def test_qwen3s_reranker_is_told_by_its_name_or_its_card(tmp_path):
    def runner(**options):
        return EngineArgs(str(folder), **options).create_model_config().runner_type

    hijacks.install()
    qwen3_reranker(folder := tmp_path / "Qwen3-Reranker-models" / "chat", tied=True)
    assert runner() == "generate"
    (folder / "README.md").write_text("---\nlicense: x\n---\r\n# Qwen3-Reranker-4B\r\n")
    assert runner() == "pooling"
    assert runner(runner="generate") == "generate"
    # Also as a program's first model, before which vLLM has not loaded its plugins.
    first = f"vllm.EngineArgs({str(folder)!r}).create_model_config().runner_type"
    subprocess.run([sys.executable, "-c", f"import vllm; assert {first} == 'pooling'"], check=True)
    assert ModelConfig(str(folder)).runner_type == "generate"  # As it is without the hijack.
