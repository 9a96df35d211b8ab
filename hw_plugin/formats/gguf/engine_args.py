"""Points vLLM's arguments at the folder that stands for a GGUF file."""

from hw_plugin import Refusal, logger
from hw_plugin.config.vllm_types import EngineArgs
from hw_plugin.formats.gguf import locate


def use_folders(arguments: EngineArgs) -> None:
    """Replaces GGUF model names with our folders, so that vllm-gguf-plugin leaves them to us."""
    drafting, name = arguments.speculative_config or {}, str(arguments.model)
    draft = str(drafting.get("model") or "")
    if not (locate.is_gguf(draft) or locate.is_gguf(name)):
        return
    from hw_plugin.formats.gguf import model_files

    hub = {"token": arguments.hf_token, "cache_dir": arguments.download_dir}
    if locate.is_gguf(draft):
        revision = arguments.revision if draft == name else drafting.get("revision")
        found = model_files.drafter_settings(draft, revision=revision, **hub)
        arguments.speculative_config = drafting | found
    if not locate.is_gguf(name):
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
    with_tokenizer = not (arguments.tokenizer or arguments.skip_tokenizer_init)
    folder = model_files.folder_for(name, with_tokenizer, revision=arguments.revision, **hub)
    if model_files.drafts_by(folder):
        raise Refusal(
            f"{name} only drafts for another model. Serve that one, and give this file as "
            '"model" in --speculative-config.'
        )
    arguments.model = folder
