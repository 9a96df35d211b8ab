"""NVIDIA ModelOpt's checkpoints: FP8 and NVFP4."""

from collections.abc import Iterator
from typing import Any

import torch

from hw_plugin.formats.checkpoints import fp8, published
from hw_plugin.formats.checkpoints.published import Found, Stored, Weights

_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "W8A16_FP8", "NVFP4", "W4A16_NVFP4")


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    scheme = config.get("quantization", config)
    for layer in (scheme.get("quantized_layers") or {"": scheme}).values():
        if (algorithm := str(layer.get("quant_algo")).upper()) not in _ALGORITHMS:
            yield algorithm


def _find(name: str, tensors: Stored) -> Found | None:
    if f"{name}_scale_2" not in tensors:
        return fp8.find_bytes(name, tensors, None)
    return name, *published.fp4(*(tensors.pop(name + end) for end in ("", "_scale", "_scale_2")))


def weights(stored: Weights, config: dict[str, Any], dtype: torch.dtype) -> Weights:
    return published.gather(stored, _find, dtype)
