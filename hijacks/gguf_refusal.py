from __future__ import annotations

from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

hijack = Hijack(
    "gguf_refusal",
    summary="Refuses a GGUF file by name, with a remedy, if `gguf_files` is off.",
    reason="vLLM calls such a file an invalid repository, before it asks the platform anything.",
    retire_when="vLLM says that it cannot read GGUF.",
)


@hijack.around("vllm.engine.arg_utils:EngineArgs.create_model_config", signature="(self)")
def create_model_config(proceed: Proceed, arguments: EngineArgs) -> object:
    from hw_plugin.quantization import feature

    feature.check_model_name(arguments.model)
    return proceed()
