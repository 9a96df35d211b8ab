from typing import Any

from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.models import qwen3_reranker

hijack = Hijack(
    "qwen3_reranker",
    summary="Serves Qwen3-Reranker, as it is published, as a reranker with its own prompt.",
    reason="vLLM takes it for a generator unless it is given three `--hf-overrides`, and then "
    "scores without the prompt that it was trained on unless it is given a `--chat-template`.",
    retire_when="vLLM reads both from the checkpoint.",
)
_PROCESSOR = "vllm.entrypoints.pooling.scoring.io_processor:CrossEncoderIOProcessor"
hijack.joins(shared.model_arguments)
hijack.relies_on("vllm.transformers_utils.repo_utils:get_hf_file_to_dict")


@hijack.around(f"{_PROCESSOR}._get_saved_chat_template", signature="(self)")
def get_saved_template(proceed: Proceed, processor: Any) -> object:
    config, (template, options) = processor.model_config.hf_config, proceed()
    marks = qwen3_reranker.MARK, "is_original_qwen3_reranker"
    is_reranker = config.model_type == "qwen3" and any(getattr(config, x, False) for x in marks)
    return template or (qwen3_reranker.TEMPLATE if is_reranker else None), options


@hijack.around(f"{_PROCESSOR}.render", signature="(self, render_params)")
def render(proceed: Proceed, processor: Any, *, render_params: dict[str, Any]) -> object:
    rendered = proceed()
    template = render_params["chat_template"] or processor.saved_chat_template
    if template == qwen3_reranker.TEMPLATE and render_params["tok_params"].truncate_prompt_tokens:
        qwen3_reranker.restore_ending(rendered["prompts"]["prompt_token_ids"], processor.tokenizer)
    return rendered
