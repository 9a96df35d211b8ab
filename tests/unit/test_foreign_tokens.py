"""Token ids are embedded only if the model's own tokenizer can have made them."""

import pydoc_data.topics

import pytest
from vllm.exceptions import VLLMValidationError
from vllm.tokenizers import get_tokenizer

from hw_plugin.features.embeddings import foreign_tokens

TEXTS = [
    "The capital of France is Paris.",
    " Naïve café owners don't  write 漢字.\n\n",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "A long text, with 🦓 and ½ in it. " * 60,
]
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


@pytest.mark.parametrize(
    ("model", "other", "problem"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", GPT2, "special tokens|vocabulary"),
        (SMOL, GPT2, "split their text differently|vocabulary"),  # It adds no special token.
        (GPT2, SMOL, "split their text differently"),
    ],
)
def test_its_own_ids_pass_and_another_tokenizers_do_not(model, other, problem):
    tokenizer = get_tokenizer(model)
    foreign_tokens.check([*map(tokenizer.encode, TEXTS)], tokenizer)
    with pytest.raises(VLLMValidationError, match=problem):
        foreign_tokens.check([*map(get_tokenizer(other).encode, TEXTS)], tokenizer)


@pytest.mark.parametrize(("model", "other"), [(SMOL, GPT2), (GPT2, SMOL)])
def test_no_stretch_of_foreign_ids_passes_by_chance(model, other):
    tokenizer = get_tokenizer(model)
    ids = get_tokenizer(other).encode(pydoc_data.topics.topics["compound"])
    for length in (1, 4, 12, 128, 256):
        for start in range(0, len(ids) - length, 37):
            with pytest.raises(VLLMValidationError, match="check_embedding_ctx_length=False"):
                foreign_tokens.check([ids[start : start + length]], tokenizer)
