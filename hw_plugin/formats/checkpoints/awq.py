"""AWQ checkpoints. Codes are packed into int32 words along each row of [inputs, outputs]."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hw_plugin.formats.checkpoints import published
from hw_plugin.formats.checkpoints.published import Found, Stored, Weights
from hw_plugin.formats.sources import Grouped

# Where in its word each of eight outputs lies.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def _group_size(config: dict[str, Any]) -> int | None:
    return config.get("group_size", config.get("q_group_size"))


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
        yield f"{bits}-bit weights"
    yield from published.unsupported_integers(4, _group_size(config))
    if not config.get("zero_point", True):
        yield "no zero points"
    if (version := str(config.get("version", "gemm")).lower()) != "gemm":
        yield f"the {version} layout"


def _codes(words: Tensor, outputs: Tensor) -> Tensor:
    shifts = torch.tensor(_SHIFTS, dtype=torch.int32)[outputs % 8, None]
    return (words.T[outputs // 8] >> shifts).byte() & 15


def weights(stored: Weights, config: dict[str, Any], dtype: torch.dtype) -> Weights:
    def find(name: str, tensors: Stored) -> Found | None:
        if (layer := name.removesuffix(".qweight")) == name:
            return None
        words, scales = tensors.pop(name), tensors.pop(f"{layer}.scales").T
        zeros = _codes(tensors.pop(f"{layer}.qzeros"), torch.arange(len(scales)))
        groups = published.even_groups(len(words), scales.shape[1], _group_size(config))
        source = Grouped("int4", lambda rows: _codes(words, rows), groups, scales, zeros)
        return f"{layer}.weight", source, (len(scales), len(words))

    return published.gather(stored, find, dtype)
