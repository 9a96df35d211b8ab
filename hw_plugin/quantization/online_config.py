"""hw_int8 and hw_int4, as vLLM's registry wants them. Every process imports this."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config

from hw_plugin.native.library import FLOAT_TYPES
from hw_plugin.quantization import ONLINE, feature


class OnlineConfig(QuantizationConfig):
    name: str

    def get_name(self) -> Any:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_TYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OnlineConfig":
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], *_: object, **__: object
    ) -> None:
        # vLLM shows a checkpoint to plugins first, so the user hears our cause and remedy.
        feature.check_checkpoint(hf_quant_cfg)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from hw_plugin.quantization import online

        return online.method_for(layer, ONLINE[self.name])


class Int8Config(OnlineConfig):
    name = "hw_int8"


class Int4Config(OnlineConfig):
    name = "hw_int4"


def register() -> None:
    for config in (Int8Config, Int4Config):
        register_quantization_config(config.name)(config)
