"""Which quantized checkpoints can run, and what loading them relies on in vLLM."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hw_plugin.config.features import Feature, Rule, refuse
from hw_plugin.quantization import AWQ, COMPRESSED_TENSORS, GPTQ, ONLINE

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The module for each format of published checkpoint, by vLLM's names for it. Such a module has
# `unsupported(quantization_config)` and `register()`. Each takes seconds to import.
_MODULES = {
    **dict.fromkeys(GPTQ, "gptq"),
    **dict.fromkeys(AWQ, "awq"),
    COMPRESSED_TENSORS: "compressed_tensors",
}
_REMEDY = "Use the unquantized checkpoint, with --quantization hw_int8 or hw_int4"


def _module_for(method: str) -> ModuleType | None:
    check_quantization(method)
    if method not in _MODULES:
        return None
    refuse(PUBLISHED.drift_rules())
    return importlib.import_module(f"hw_plugin.quantization.{_MODULES[method]}")


def check_quantization(method: str) -> None:
    refuse([(method not in (*ONLINE, *_MODULES), f"{method} quantization", _REMEDY)])


def register(method: str) -> None:
    """Has vLLM load a checkpoint of this format onto our kernels."""
    if module := _module_for(method):
        module.register()


def check_checkpoint(config: dict[str, Any]) -> None:
    """`config` is a published checkpoint's `quantization_config`."""
    if module := _module_for(method := config["quant_method"]):
        schemes = dict.fromkeys(module.unsupported(config))
        refuse((True, f"{method} with {scheme}", _REMEDY) for scheme in schemes)


def check_model_name(name: str) -> None:
    refuse([(name.strip().lower().endswith(".gguf"), "GGUF files", _REMEDY)])


def _published(config: VllmConfig) -> dict[str, Any] | None:
    model = config.model_config
    return model.model_arch_config.quantization_config if model else None


def _published_rules(config: VllmConfig) -> Iterator[Rule]:
    method = (_published(config) or {}).get("quant_method")
    yield config.model_config.is_moe, f"experts in {method}", _REMEDY


ON_LOADING = Feature(
    "hw_int8 and hw_int4",
    lambda config: config.model_config and config.model_config.quantization in ONLINE,
    relies_on=["hw_plugin.quantization.online"],
)
PUBLISHED = Feature(
    "published quantized checkpoints",
    _published,
    relies_on=[
        *(f"hw_plugin.quantization.{module}" for module in sorted(set(_MODULES.values()))),
        "vllm.model_executor.kernels.linear:MPLinearKernel._get_weight_params",
    ],
    rules=_published_rules,
)
