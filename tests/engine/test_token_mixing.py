"""A model on vLLM's transformers back end is right, or is refused."""

import pytest
from vllm import ModelRegistry
from vllm.model_executor.models.transformers import (
    TransformersForCausalLM,
    TransformersForSequenceClassification,
    TransformersMoEForCausalLM,
)

from tests.engine import test_embedders, tiny
from tests.engine.parity import assert_parity, engine, graph_steps, random_prompts, scored

GROUPED = {"hidden_size": 96, "num_key_value_heads": 2, "head_dim": 16}
OPTIONS = tiny.OPTIONS | {"model_impl": "transformers"}
full = pytest.mark.full


@pytest.fixture(autouse=True, scope="module")
def _imported():
    """vLLM would import each class in a process of its own."""
    for kind in (
        TransformersForCausalLM,
        TransformersMoEForCausalLM,
        TransformersForSequenceClassification,
    ):
        ModelRegistry.register_model(kind.__name__, kind)


def assert_refused(folder, capfd, cause, **options):
    with (
        pytest.raises(RuntimeError, match="initialization failed"),
        engine(folder, **OPTIONS | options),
    ):
        pass
    assert f"cannot run {cause}" in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("doge", {}, "the attention mask of DogeAttention"),
        ("zaya", {"moe_intermediate_size": 32}, "the mixing of tokens before ZayaAttention"),
        ("mixtral", {"hidden_act": "gelu"}, "the activation of MixtralExperts"),
        # vLLM makes no chunks, and they differ from plain attention only past the probe's tokens.
        (
            "llama4_text",
            {"attention_chunk_size": 64, "moe_layers": []},
            "the attention mask of Llama4TextAttention",
        ),
    ],
)
def test_what_vllm_would_drop_is_refused(tmp_path, capfd, family, changes, cause):
    tiny.save(tmp_path, family, **GROUPED | changes)
    assert_refused(tmp_path, capfd, cause)


def test_a_classifier_that_would_lose_its_pooler_is_refused(tmp_path, capfd):
    test_embedders.build("bert-reranker", tmp_path)
    assert_refused(tmp_path, capfd, "the pooler before the classifier", max_num_batched_tokens=256)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {}),  # It has a window on every other layer, and a soft cap.
        ("qwen2_moe", {}),  # It makes a mask that it does not use.
        pytest.param("gemma4_text", {}, marks=full),  # It slices its masks.
        pytest.param("mixtral", {"tensor_parallel_size": 2}, marks=full),
        pytest.param("llama", {"pipeline_parallel_size": 2}, marks=full),
        pytest.param("llama", {"dtype": "bfloat16", "enable_lora": True}, marks=full),
    ],
)
def test_an_ordinary_model_is_right(tmp_path, family, options):
    with engine(tiny.save(tmp_path, family, **tiny.WHOLE_GROUPS), **OPTIONS | options) as llm:
        assert_parity(llm, llm.generate(random_prompts([70, 5]), scored(prompt_logprobs=0)))
        assert graph_steps(llm)["replayed"]
