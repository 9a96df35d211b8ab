"""compressed-tensors checkpoints: integers of 8 and 4 bits, FP8, NVFP4 and MXFP4."""

from collections.abc import Iterator
from typing import Any

import torch

from hw_plugin.formats.checkpoints import fp8, published
from hw_plugin.formats.checkpoints.published import Found, Stored, Weights
from hw_plugin.formats.sources import Grouped, take, unpack_bits


def _schemes(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Yields each layer group's weight scheme and layout. Activation schemes are ignored."""
    for group in config.get("config_groups", {}).values():
        if scheme := group.get("weights"):
            yield scheme, group.get("format") or config.get("format")


def _block(scheme: dict[str, Any]) -> list[int] | None:
    block = scheme.get("block_structure")
    return [*map(int, block.split("x"))] if isinstance(block, str) else block


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    if config.get("transform_config"):
        yield "a transform_config"
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"the {sparsity} layout"
    for scheme, layout in _schemes(config):
        bits, group = scheme["num_bits"], scheme.get("group_size")
        if layout == "marlin-24":
            yield f"the {layout} layout"
        elif scheme.get("type", "int") == "int":
            yield from published.unsupported_integers(bits, group)
            if layout != "pack-quantized" and not (bits == 8 and scheme.get("symmetric", True)):
                yield f"{bits}-bit or asymmetric integers in the {layout} layout"
        elif bits == 8:
            yield from fp8.unsupported_block(_block(scheme) or (group and (1, group)))
        elif bits != 4 or group not in (16, 32):
            yield f"{bits}-bit floats in groups of {group}"


def _integers(name: str, tensors: Stored, sizes: list[int]) -> Found:
    words, scales = tensors.pop(f"{name}_packed"), tensors.pop(f"{name}_scale")
    outputs, inputs = tensors.pop(f"{name}_shape").tolist()
    bits = 8 if words.shape[1] * 4 >= inputs else 4
    scales = scales.reshape(-1, scales.shape[-1] if scales.dim() == 2 else 1).expand(outputs, -1)
    zeros, groups = tensors.pop(f"{name}_zero_point", None), tensors.pop(f"{name}_g_idx", None)
    if zeros is not None:
        zeros = unpack_bits(zeros.T, bits).T
    if groups is None or (groups < 0).any():
        fitting = (size for size in sizes if -(-inputs // size) == scales.shape[1])
        groups = published.even_groups(inputs, scales.shape[1], next(fitting, None))
    source = Grouped(
        f"int{bits}",
        lambda rows: unpack_bits(take(words, rows), bits),
        groups.long(),
        scales,
        zeros,
    )
    return name, source, (outputs, inputs)


def weights(stored: Weights, config: dict[str, Any], dtype: torch.dtype) -> Weights:
    schemes = [scheme for scheme, _ in _schemes(config)]
    block = next(filter(None, map(_block, schemes)), None)
    sizes = [size for scheme in schemes if (size := scheme.get("group_size") or 0) > 0]

    def find(name: str, tensors: Stored) -> Found | None:
        if (weight := name.removesuffix("_packed")) == name:
            found = fp8.find_bytes(name, tensors, block)
            if found:
                tensors.pop(f"{name}_zero_point", None)  # It is symmetric, so these are zeros.
            return found
        if tensors[name].dtype == torch.int32:
            return _integers(weight, tensors, sizes)
        divisor = tensors.pop(f"{weight}_global_scale", None)
        factor = None if divisor is None else 1 / divisor.float()
        return weight, *published.fp4(tensors.pop(name), tensors.pop(f"{weight}_scale"), factor)

    return published.gather(stored, find, dtype)
