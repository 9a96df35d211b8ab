"""compressed-tensors checkpoints: W8A8, W8A16 and W4A16."""

from collections.abc import Iterator
from typing import Any

from hw_plugin.quantization import linear_kernels
from hw_plugin.quantization.linear_kernels import unsupported_integers


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    """The parts of a checkpoint's scheme that the kernels cannot take."""
    for key in ("kv_cache_scheme", "transform_config"):
        if config.get(key):
            yield f"a {key}"
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield f"the {sparsity} layout"
    for group in config.get("config_groups", {}).values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations")
        bits, strategy = weights.get("num_bits", 16), weights.get("strategy")
        name = f"W{bits}A{inputs['num_bits'] if inputs else 16}"
        if any(part and part.get("type", "int") != "int" for part in (weights, inputs)):
            yield f"floating-point {name}"
        elif name not in ("W8A8", "W8A16", "W4A16"):
            yield name
        elif strategy not in (("channel", "tensor") if inputs else ("channel", "group")):
            yield f"{name} with a scale for each {strategy}"
        else:
            yield from unsupported_integers(
                bits, weights.get("group_size"), weights.get("symmetric", True)
            )
            layout = group.get("format") or config.get("format")
            if not inputs and layout != "pack-quantized":
                yield f"{name} in the {layout} layout"
        if weights.get("actorder") in (True, "group", "dynamic"):
            yield "activation order (actorder)"
        if group.get("output_activations"):
            yield "quantized outputs"
        if any("embed" in target.lower() for target in group["targets"]):
            yield "quantized embeddings"


def register() -> None:
    linear_kernels.register()
