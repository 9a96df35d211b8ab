from typing import Any

from hijacks.registry import Hijack

hijack = Hijack(
    "gguf_refusal",
    summary="Refuses a GGUF file by name, with a remedy.",
    reason="vLLM calls such a file an invalid repository, before it asks the platform anything.",
    retire_when="vLLM says that it cannot read GGUF, or the plugin can read it.",
)


@hijack.wraps("vllm.engine.arg_utils:EngineArgs.create_model_config", signature="(self)")
def create_model_config(wrapped: Any, arguments: Any, args: Any, kwargs: Any) -> Any:
    from hw_plugin import support

    support.check_model_name(arguments.model)
    return wrapped()
