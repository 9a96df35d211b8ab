"""Which module reads each format of checkpoint, and which schemes it refuses."""

import importlib
from types import ModuleType
from typing import Any

from hw_plugin.config.features import refuse
from hw_plugin.config.vllm_types import ModelConfig
from hw_plugin.formats import (
    AUTO_ROUND,
    AWQ,
    COMPRESSED_TENSORS,
    FP8,
    GGUF,
    GPTQ,
    MODELOPT,
    MXFP4,
    ONLINE,
)

# The module that reads each format of checkpoint, and vLLM's names for it. Such a module has
# `unsupported(scheme)` and `weights(stored, scheme, dtype)`, where a scheme is the checkpoint's
# `quantization_config`.
_FORMATS = {
    "gptq": GPTQ,
    "awq": AWQ,
    "auto_round": AUTO_ROUND,
    "compressed_tensors": (COMPRESSED_TENSORS,),
    "fp8": FP8,
    "mxfp4": MXFP4,
    "modelopt": MODELOPT,
    "saved": tuple(ONLINE),
}
_MODULES = {name: module for module, names in _FORMATS.items() for name in names}
_REMEDY = "Use the unquantized checkpoint, with --quantization hw_int8 or hw_int4"


def module_for(method: str) -> ModuleType:
    check_quantization(method)
    return importlib.import_module(f"{__package__}.{_MODULES[method]}")


def check_quantization(method: str) -> None:
    refuse([(method not in (GGUF, *_MODULES), f"{method} quantization", _REMEDY)])


def method_of(scheme: dict[str, Any], asked: str | None) -> str:
    """Returns the name that vLLM should use for the method. `asked` may be any of its aliases."""
    own = scheme["quant_method"]
    names = (own,) if own in (GGUF, *ONLINE) else _FORMATS[_MODULES[own]]
    refuse(
        [
            (
                asked and asked not in names,
                f"--quantization {asked} on a checkpoint that is already quantized",
                "Drop that flag",
            )
        ]
    )
    return names[0] if names in (GPTQ, AWQ, AUTO_ROUND) else own


def check_checkpoint(config: dict[str, Any]) -> None:
    """Refuses a checkpoint whose `quantization_config` has a scheme that we cannot read."""
    if (method := config["quant_method"]) != GGUF:
        schemes = dict.fromkeys(module_for(method).unsupported(config))
        refuse((True, f"{method} with {scheme}", _REMEDY) for scheme in schemes)


def stored_scheme(model: ModelConfig) -> dict[str, Any]:
    """Returns the `quantization_config` in config.json, or {} if there is none."""
    return model.model_arch_config.quantization_config or {}
