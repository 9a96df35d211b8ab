from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hijacks.registry import Hijack, Proceed
from hw_plugin.models import qwen3_reranker

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

hijack = Hijack(
    "qwen3_reranker",
    summary="Serves Qwen3-Reranker, as it is published, as a reranker with its own prompt.",
    reason="vLLM takes it for a generator unless it is given three `--hf-overrides`, and then "
    "scores without the prompt that it was trained on unless it is given a `--chat-template`.",
    retire_when="vLLM reads both from the checkpoint.",
)
hijack.relies_on("vllm.transformers_utils.repo_utils:get_hf_file_to_dict")


@hijack.around(
    "vllm.engine.arg_utils:EngineArgs.__post_init__", signature="(self)", outside="unreachable_hub"
)
def new_arguments(proceed: Proceed, arguments: EngineArgs) -> None:
    from hw_plugin.quantization.gguf import locate

    proceed()
    if not locate.is_gguf(str(arguments.model)):  # Such a file's reader sees to it.
        qwen3_reranker.configure(arguments)


@hijack.around(
    "vllm.entrypoints.pooling.scoring.io_processor:CrossEncoderIOProcessor._get_saved_chat_template",
    signature="(self)",
)
def get_saved_template(proceed: Proceed, processor: Any) -> object:
    config, (template, options) = processor.model_config.hf_config, proceed()
    marks = qwen3_reranker.MARK, "is_original_qwen3_reranker"
    is_reranker = config.model_type == "qwen3" and any(getattr(config, x, False) for x in marks)
    return template or (qwen3_reranker.TEMPLATE if is_reranker else None), options
