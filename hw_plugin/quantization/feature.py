"""Which quantized checkpoints can run, and what loading them relies on in vLLM."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hw_plugin.config.features import Feature, Rule, needs_hijack, refuse
from hw_plugin.quantization import (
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

if TYPE_CHECKING:
    from vllm.config import LoadConfig, ModelConfig, VllmConfig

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
    return importlib.import_module(f"hw_plugin.quantization.{_MODULES[method]}")


def check_quantization(method: str) -> None:
    refuse([(method not in (GGUF, *_MODULES), f"{method} quantization", _REMEDY)])


def method_of(scheme: dict[str, Any], asked: str | None) -> str:
    """What vLLM is to call the checkpoint's method. The user may ask for any of its names."""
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


def register(method: str) -> None:
    """Has vLLM load a checkpoint of this format onto our kernels."""
    from hw_plugin.quantization import online_config

    check_quantization(method)
    online_config.config_class(method)


def prepare_to_load(model: ModelConfig, load_config: LoadConfig) -> None:
    """Just before vLLM loads this model."""
    from hw_plugin.quantization import loader

    if model.quantization:
        register(model.quantization)
    loader.prepare(load_config)


def check_checkpoint(config: dict[str, Any]) -> None:
    """`config` is a published checkpoint's `quantization_config`."""
    if (method := config["quant_method"]) != GGUF:
        schemes = dict.fromkeys(module_for(method).unsupported(config))
        refuse((True, f"{method} with {scheme}", _REMEDY) for scheme in schemes)


def check_model_name(name: str) -> None:
    if name.strip().lower().endswith(".gguf"):
        refuse([needs_hijack("GGUF files", "gguf_files")])


def stored_scheme(model: ModelConfig) -> dict[str, Any]:
    """Empty if config.json does not say that the checkpoint is quantized."""
    return model.model_arch_config.quantization_config or {}


def _method(config: VllmConfig) -> str | None:
    return config.model_config.quantization if config.model_config else None


def _rules(config: VllmConfig) -> Iterator[Rule]:
    method = _method(config)
    is_stored = stored_scheme(config.model_config) or method in GPTQ + AWQ
    yield (
        not is_stored and method not in ONLINE,
        f"{method} quantization of an unquantized checkpoint",
        "Set --quantization to hw_int8 or hw_int4",
    )
    # These restore a model's parameters as a GPU had them, and never call its load_weights.
    load_format = config.load_config.load_format
    yield (
        load_format in ("sharded_state", "runai_streamer_sharded", "ipc_cache", "model_share"),
        f"quantized weights with --load-format {load_format}",
        "Drop that flag",
    )


QUANTIZATION = Feature("quantized weights", _method, rules=_rules)
