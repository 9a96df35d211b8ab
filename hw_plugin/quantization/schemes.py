"""Which of a published checkpoint's schemes the kernels cannot take."""

from collections.abc import Iterator
from typing import Any

from hw_plugin.native.ops import QUANT_GROUP
from hw_plugin.quantization import AWQ, COMPRESSED_TENSORS, GPTQ


def _integers(bits: int, group: int | None, symmetric: bool) -> Iterator[str]:
    if bits not in (4, 8):
        yield f"{bits}-bit weights"
    if bits == 8 and not symmetric:
        yield "asymmetric 8-bit weights"
    if group not in (None, -1) and group % QUANT_GROUP:
        yield f"groups of {group}"


def _gptq(config: dict[str, Any]) -> Iterator[str]:
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format")
    if layout in ("marlin", "marlin_24", "bitblas"):
        yield f"the {layout} layout"
    exceptions: list[dict[str, Any]] = [*(config.get("dynamic") or {}).values()]
    for changes in ({}, *exceptions):
        scheme = config | changes
        yield from _integers(scheme["bits"], scheme["group_size"], True)
        if not scheme.get("sym", True):
            yield "asymmetric weights"
        if scheme.get("desc_act") and scheme["group_size"] != -1:
            yield "activation order (desc_act)"


def _awq(config: dict[str, Any]) -> Iterator[str]:
    bits = config.get("bits", config.get("w_bit", 4))
    yield from _integers(bits, config.get("group_size", config.get("q_group_size")), False)
    if not config.get("zero_point", True):
        yield "no zero points"
    if (version := str(config.get("version", "gemm")).lower()) != "gemm":
        yield f"the {version} layout"


def _compressed_tensors(config: dict[str, Any]) -> Iterator[str]:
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
            yield from _integers(bits, weights.get("group_size"), weights.get("symmetric", True))
            layout = group.get("format") or config.get("format")
            if not inputs and layout != "pack-quantized":
                yield f"{name} in the {layout} layout"
        if weights.get("actorder") in (True, "group", "dynamic"):
            yield "activation order (actorder)"
        if group.get("output_activations"):
            yield "quantized outputs"
        if any("embed" in target.lower() for target in group["targets"]):
            yield "quantized embeddings"


def lacking(method: str, config: dict[str, Any]) -> list[str]:
    """`config` is the checkpoint's `quantization_config`."""
    checks = {COMPRESSED_TENSORS: _compressed_tensors}
    checks |= dict.fromkeys(GPTQ, _gptq) | dict.fromkeys(AWQ, _awq)
    return list(dict.fromkeys(checks[method](config))) if method in checks else []
