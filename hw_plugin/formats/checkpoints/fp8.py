"""FP8 checkpoints as DeepSeek, Qwen and Meta publish them: scales by tensor, row or block."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hw_plugin.formats.checkpoints import published
from hw_plugin.formats.checkpoints.published import Found, Stored, Weights


def unsupported_block(block: Sequence[int] | None) -> Iterator[str]:
    if block and block[1] % 128:
        yield f"blocks of {block[0]} by {block[1]}"


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    if not re.fullmatch(r"(torch\.)?(float8_|fp8_)?e4m3(fn)?", kind := config.get("fmt") or "e4m3"):
        yield f"{kind} weights"
    yield from unsupported_block(config.get("weight_block_size"))


def find_bytes(name: str, tensors: Stored, block: Sequence[int] | None) -> Found | None:
    """Pops an FP8 or int8 weight, stored under its own name, and its scales. None if not one."""
    if tensors[name].dtype not in (torch.float8_e4m3fn, torch.int8):
        return None
    # Despite its name, a `scale_inv` multiplies too. The last name is Mistral's.
    mistrals = f"{name.removesuffix('weight')}qscale_weight"
    for scales in (f"{name}_scale", f"{name}_scale_inv", mistrals):
        if scales in tensors:
            codes = tensors.pop(name)
            return name, published.bytes_with_scales(codes, tensors.pop(scales), block), codes.shape
    return None


def weights(stored: Weights, config: dict[str, Any], dtype: torch.dtype) -> Weights:
    block = config.get("weight_block_size")
    return published.gather(stored, lambda name, tensors: find_bytes(name, tensors, block), dtype)
