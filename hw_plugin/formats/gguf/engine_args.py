"""Points vLLM's arguments at the folder that stands for a GGUF file."""

from hw_plugin import logger
from hw_plugin.config.vllm_types import EngineArgs
from hw_plugin.formats.gguf import locate


def use_folders(arguments: EngineArgs) -> None:
    """Replaces GGUF model names with our folders, so that vllm-gguf-plugin leaves them to us."""

    def folder_for(name: str, with_tokenizer: bool = True) -> str:
        from hw_plugin.formats.gguf import model_files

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
        logger.warning("--hf-config-path is ignored for a GGUF file.")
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
