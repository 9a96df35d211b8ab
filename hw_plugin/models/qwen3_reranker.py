"""Qwen3-Reranker, which is published as a generator that answers "yes" or "no" to one prompt."""

import re
from pathlib import Path
from typing import Any

from hw_plugin.config.vllm_types import EngineArgs

# The model's answer follows this, so a prompt that lacks it gets a score that means nothing.
_ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
# The prompt that it was trained on, from its model card. Jinja drops a template's last newline.
TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ instruction | default('Given a web search query, retrieve "
    "relevant passages that answer the query', true) }}\n<Query>: {{ messages[0]['content'] }}\n"
    "<Document>: {{ messages[1]['content'] }}" + _ENDING + "\n"
)
# In the configuration of a model that needs that template, and whose head is already one score.
MARK = "is_qwen3_reranker"


def restore_ending(tokens: list[int], tokenizer: Any) -> None:
    """Overwrites a prompt's last tokens with the template's ending, which truncation may cut."""
    ending = tokenizer.encode(_ENDING, add_special_tokens=False)[-len(tokens) :]
    tokens[-len(ending) :] = ending


def is_named(name: str) -> bool:
    return bool(re.search("qwen3[-_ ]?reranker", name, re.IGNORECASE))


def _is_published(model: str, revision: str | None) -> bool:
    """Recognises Qwen3-Reranker by its name or model card, as its config.json is any Qwen3's."""
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    path = Path(model)
    names = [path.parts[-3] if path.parent.name == "snapshots" else path.resolve().name]
    if (card := path / "README.md").is_file():
        names += re.findall("^# (.*)", card.read_text(errors="replace"), re.MULTILINE)[:1]
    if not any(map(is_named, names)):
        return False
    config = get_hf_file_to_dict("config.json", model, revision) or {}
    return config.get("architectures") == ["Qwen3ForCausalLM"]


def configure(arguments: EngineArgs) -> None:
    """Sets Qwen3-Reranker up as a classifier, unless the user asked to run it as something else."""
    given = arguments.hf_overrides or {}
    if arguments.runner not in ("auto", "pooling") or arguments.convert not in ("auto", "classify"):
        return
    if isinstance(given, dict) and _is_published(str(arguments.model), arguments.revision):
        arguments.hf_overrides = {
            "architectures": ["Qwen3ForSequenceClassification"],
            "classifier_from_token": ["no", "yes"],
            "is_original_qwen3_reranker": True,
        } | given
