"""Our methods, as vLLM's registry wants them. Every process imports this.

They have vLLM build every layer unquantized. loader.py does the rest.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from hw_plugin.formats import AWQ, GGUF, GPTQ, ONLINE
from hw_plugin.formats.checkpoints import readers
from hw_plugin.native.library import FLOAT_TYPES


class QuantConfig(QuantizationConfig):
    method = ""

    def __init__(self, scheme: dict[str, Any] | None = None) -> None:
        """`scheme` is the checkpoint's `quantization_config`, if it is quantized already."""
        super().__init__()
        self.scheme = scheme

    def get_name(self) -> Any:
        # vLLM's models know the published methods' names, and would prepare for a GPU's kernels.
        return self.method if self.method in ONLINE else "hw_plugin"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_TYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        if cls.method in GPTQ + AWQ:
            return ["quantize_config.json", "quant_config.json"]
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantConfig:
        # A scheme in a file of its own, and not in config.json, is first seen here.
        scheme = {"quant_method": cls.method} | config
        readers.check_checkpoint(scheme)
        return cls(scheme)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, *_: object, **__: object
    ) -> Any:
        if cls.method not in ONLINE:  # vLLM forbids an answer under one of its own methods' names.
            return None
        # vLLM shows a checkpoint to plugins first, so the user hears our cause and remedy.
        readers.check_checkpoint(hf_quant_cfg)
        return readers.method_of(hf_quant_cfg, user_quant)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from hw_plugin.weights.online import OFFERED

        setattr(layer, OFFERED, True)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles by method name, as another process cannot import a class made at run time."""
        return _restore, (self.method,), vars(self)


@functools.cache
def config_class(method: str) -> type[QuantConfig]:
    made = type(QuantConfig.__name__, (QuantConfig,), {"method": method})
    return register_quantization_config(method)(made)


def _restore(method: str) -> QuantConfig:
    return config_class(method)()


def register(method: str) -> None:
    """Has vLLM load a checkpoint of this format onto our kernels."""
    readers.check_quantization(method)
    config_class(method)


def register_own() -> None:
    """Registers our methods. A published one replaces vLLM's only when a checkpoint needs it."""
    for method in (*ONLINE, GGUF):
        config_class(method)
