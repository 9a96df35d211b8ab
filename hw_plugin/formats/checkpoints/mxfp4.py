"""gpt-oss's MXFP4 experts: [experts, outputs, groups, 16] bytes, and an exponent for each group."""

from collections.abc import Iterator
from typing import Any

import torch

from hw_plugin.formats.checkpoints import published
from hw_plugin.formats.checkpoints.published import Found, Stored, Weights
from hw_plugin.formats.lazy import LazyWeight


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    return iter(())


def _find(name: str, tensors: Stored) -> Found | None:
    if (weight := name.removesuffix("_blocks")) == name:
        return None
    return weight, *published.fp4(tensors.pop(name).flatten(-2), tensors.pop(f"{weight}_scales"))


def weights(stored: Weights, config: dict[str, Any], dtype: torch.dtype) -> Weights:
    for name, weight in published.gather(stored, _find, dtype):
        # The unquantized checkpoint has its inputs first.
        yield name, weight.mT if isinstance(weight, LazyWeight) else weight
