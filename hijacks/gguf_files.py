from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from hijacks.registry import Hijack, Proceed

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

hijack = Hijack(
    "gguf_files",
    summary="Takes a GGUF file, REPO:TYPE or ollama:NAME as a model or as a draft model.",
    reason="vLLM looks for config.json and the tokenizer before it asks a plugin anything, and "
    "calls such a name an invalid repository.",
    retire_when="vLLM lets a plugin turn a model's name into a folder.",
)
_ARGUMENTS = "vllm.engine.arg_utils"


def use_folders(arguments: EngineArgs) -> None:
    """Once this has run, vllm-gguf-plugin sees no GGUF file, and leaves the model to us."""
    from hw_plugin.quantization.gguf import locate

    def folder_for(name: str, with_tokenizer: bool = True) -> str:
        from hw_plugin.quantization.gguf import model_files

        revision = arguments.revision if name == arguments.model else None
        hub = {
            "revision": revision,
            "token": arguments.hf_token,
            "cache_dir": arguments.download_dir,
        }
        return model_files.folder_for(name, with_tokenizer, **hub)

    drafting = arguments.speculative_config or {}
    if locate.is_gguf(draft := str(drafting.get("model") or "")):
        arguments.speculative_config = drafting | {"model": folder_for(draft)}
    if not locate.is_gguf(name := str(arguments.model)):
        return
    if arguments.tokenizer == name:
        arguments.tokenizer = None
    if arguments.hf_config_path:
        logging.getLogger("vllm.hw_plugin").warning("--hf-config-path is ignored for a GGUF file.")
        arguments.hf_config_path = None
    # Guides to vLLM's own support for GGUF give these.
    if arguments.quantization == "gguf":
        arguments.quantization = None
    if arguments.load_format == "gguf":
        arguments.load_format = "auto"
    if arguments.config_format == "gguf":
        arguments.config_format = "auto"
    arguments.served_model_name = arguments.served_model_name or name
    arguments.model = folder_for(name, not (arguments.tokenizer or arguments.skip_tokenizer_init))


@hijack.around(
    f"{_ARGUMENTS}:EngineArgs.create_engine_config",
    signature="(self, usage_context=..., headless=...)",
)
@hijack.around(f"{_ARGUMENTS}:EngineArgs.create_model_config", signature="(self)")
def create_config(proceed: Proceed, arguments: EngineArgs) -> object:
    use_folders(arguments)
    return proceed()


@hijack.around(f"{_ARGUMENTS}:get_model_path", signature="(model, revision=...)")
def get_model_path(proceed: Proceed, *, model: object) -> object:
    """Offline, vLLM would look for REPO:TYPE in the hub's cache."""
    from hw_plugin.quantization.gguf import locate

    return model if locate.is_gguf(str(model)) else proceed()
