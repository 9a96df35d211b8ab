"""Refuses a LoRA adapter that cannot load, before an engine meets it."""

import os
from argparse import Namespace
from pathlib import Path

from hw_plugin import Refusal
from hw_plugin.config.features import refuse
from hw_plugin.startup import mistakes

_CONFIG = "adapter_config.json"
_FILES = f"Name a folder in PEFT's format, with {_CONFIG} and adapter_model.safetensors"


def _refusal(name: str, cause: object, remedy: str = _FILES) -> Refusal:
    return Refusal(f"The LoRA adapter {name!r} cannot be loaded: {cause}. {remedy}.")


def of_rejection(error: Exception) -> Refusal:
    """Returns the refusal for one of --lora-modules that the engine has failed to load."""
    cause = str(error).removeprefix("Call to add_lora method failed: ").rstrip(".")
    remedy = "Check that it is whole, and was trained for this model"
    return Refusal(f"An adapter in --lora-modules cannot be loaded: {cause}. {remedy}.")


def check_format(name: str, path: str) -> None:
    """Raises Refusal for a GGUF file, or any other file in place of a folder."""
    from hw_plugin.formats.gguf import locate

    local = Path(os.path.expanduser(path))
    holds_only_gguf = not os.path.exists(local / _CONFIG) and any(local.glob("*.gguf"))
    if holds_only_gguf or locate.is_gguf(path):
        remedy = f"{_FILES}, or merge it into the model with llama-export-lora"
        raise _refusal(name, f"{path} is in GGUF, which only a model may be", remedy)
    if os.path.isfile(local):
        raise _refusal(name, f"{path} is a file")


def _check_folder(name: str, folder: Path, max_rank: int) -> None:
    from vllm.config import LoRAConfig
    from vllm.lora.peft_helper import PEFTHelper

    if not ((folder / _CONFIG).is_file() and any(folder.glob("adapter_model.*"))):
        raise _refusal(name, f"{folder} lacks its configuration or its weights")
    try:
        settings = PEFTHelper.from_local_dir(str(folder), None)
    except (OSError, ValueError, TypeError) as error:
        raise _refusal(name, f"its {_CONFIG} cannot be read ({error})") from error
    try:
        settings.validate_legal(LoRAConfig(max_lora_rank=max_rank))  # type: ignore[arg-type]
    except ValueError as error:
        merge = "merge the adapter into the model"
        remedy = (
            f"Raise --max-lora-rank, or {merge}" if "rank" in str(error) else merge.capitalize()
        )
        raise _refusal(name, str(error).rstrip("."), remedy) from error


def check_flags(arguments: Namespace) -> None:
    """Checks each of --lora-modules, as far as can be told without the model."""
    for module in arguments.lora_modules or ():
        refuse([(not arguments.enable_lora, "--lora-modules without --enable-lora", "Add it")])
        check_format(module.name, module.path)
        mistakes.check_exists(module.path)
        if (folder := Path(os.path.expanduser(module.path))).is_dir():
            _check_folder(module.name, folder, arguments.max_lora_rank)
