"""GPTQ checkpoints. Codes are packed into int32 words down each column of [inputs, outputs]."""

from collections.abc import Iterator
from typing import Any

import torch

from hw_plugin.formats.checkpoints import published
from hw_plugin.formats.checkpoints.published import Found, Stored, Weights
from hw_plugin.formats.sources import Grouped, take, unpack_bits


def _schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the default scheme, followed by the per-layer overrides in `dynamic`."""
    return [config, *(config | changes for changes in (config.get("dynamic") or {}).values())]


def _layout(config: dict[str, Any]) -> str | None:
    return config.get("checkpoint_format") or config.get("format")


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    layout = "marlin" if config.get("is_marlin_format") else _layout(config)
    if layout in ("marlin", "marlin_24", "bitblas"):
        yield f"the {layout} layout"
    for scheme in _schemes(config):
        yield from published.unsupported_integers(scheme["bits"], scheme["group_size"])


def weights(stored: Weights, config: dict[str, Any], dtype: torch.dtype) -> Weights:
    is_symmetric = all(scheme.get("sym", True) for scheme in _schemes(config))

    def find(name: str, tensors: Stored) -> Found | None:
        if (layer := name.removesuffix(".qweight")) == name:
            return None
        words, scales = tensors.pop(name), tensors.pop(f"{layer}.scales").T
        stored_zeros, groups = tensors.pop(f"{layer}.qzeros"), tensors.pop(f"{layer}.g_idx", None)
        bits = 32 * stored_zeros.shape[1] // len(scales)
        inputs = len(words) * 32 // bits
        if groups is None or not groups.numel():
            groups = published.even_groups(inputs, scales.shape[1], config["group_size"])
        # The first version of the format stores each zero less one.
        zeros = unpack_bits(stored_zeros, bits).T + (_layout(config) != "gptq_v2") & (1 << bits) - 1
        source = Grouped(
            f"int{bits}",
            lambda rows: unpack_bits(take(words, rows, 1).T, bits),
            groups.long(),
            scales,
            None if is_symmetric else zeros,
        )
        return f"{layer}.weight", source, (len(scales), inputs)

    return published.gather(stored, find, dtype)
