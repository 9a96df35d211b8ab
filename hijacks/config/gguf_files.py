from hijacks import shared
from hijacks.registry import Hijack, Proceed
from hw_plugin.config.vllm_types import EngineArgs

hijack = Hijack(
    "gguf_files",
    summary="Takes a GGUF file, REPO:TYPE or ollama:NAME as a model or as a draft model.",
    reason="vLLM looks for config.json and the tokenizer before it asks a plugin anything, and "
    "calls such a name an invalid repository.",
    retire_when="vLLM lets a plugin turn a model's name into a folder.",
    dispensable=True,
)
hijack.joins(shared.model_arguments)
_ARGUMENTS = "vllm.engine.arg_utils"


@hijack.around(
    f"{_ARGUMENTS}:EngineArgs.create_engine_config",
    signature="(self, usage_context=..., headless=...)",
)
def create_config(proceed: Proceed, arguments: EngineArgs) -> object:
    from hw_plugin.formats.gguf import engine_args

    engine_args.use_folders(arguments)
    return proceed()


@hijack.around(f"{_ARGUMENTS}:get_model_path", signature="(model, revision=...)")
def get_model_path(proceed: Proceed, *, model: object) -> object:
    """Leaves a GGUF name as it is. Offline, vLLM would look for REPO:TYPE in the hub's cache."""
    from hw_plugin.formats.gguf import locate

    return model if locate.is_gguf(str(model)) else proceed()
