"""Qwen3-Reranker, which is published as a generator that answers "yes" or "no" to one prompt."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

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
    """Of a prompt that may have been truncated. The end of the document makes room for it."""
    ending = tokenizer.encode(_ENDING, add_special_tokens=False)[-len(tokens) :]
    tokens[-len(ending) :] = ending


def is_named(name: str) -> bool:
    return bool(re.search("qwen3[-_ ]?reranker", name, re.IGNORECASE))


def _is_published(model: str, revision: str | None) -> bool:
    """Its config.json is that of any Qwen3, so only its name or its model card tells."""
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
    """Unless the user has said what to run it as."""
    given = arguments.hf_overrides or {}
    if arguments.runner not in ("auto", "pooling") or arguments.convert not in ("auto", "classify"):
        return
    if isinstance(given, dict) and _is_published(str(arguments.model), arguments.revision):
        arguments.hf_overrides = {
            "architectures": ["Qwen3ForSequenceClassification"],
            "classifier_from_token": ["no", "yes"],
            "is_original_qwen3_reranker": True,
        } | given
