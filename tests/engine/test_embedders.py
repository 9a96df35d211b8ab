"""Each family of embedder and reranker: right, replayed, and bit-identical in any batch."""

import pytest
import torch
import transformers as hf
from vllm.config import PoolerConfig

from tests import support
from tests.engine import tiny, tiny_media
from tests.engine.parity import graph_breaks, graph_steps, on_runner, random_prompts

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
# By transformers' model type: how it pools, unless it reranks, and what its configuration needs.
FAMILIES = {
    "bert": ("MEAN", {}),
    "bert-reranker": (None, {}),
    "xlm-roberta": ("CLS", {}),
    "xlm-roberta-reranker": (None, {}),
    "modernbert": ("MEAN", MODERN),
    "modernbert-reranker": (None, MODERN),
    "nomic_bert": ("MEAN", NOMIC),
    "gte": ("CLS", {}),
    "gemma3_text": ("MEAN", GEMMA),
    "qwen3": ("LAST", GROUPED),
    "qwen3-reranker": (None, GROUPED),
}
QUICK = "bert", "modernbert-reranker"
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
