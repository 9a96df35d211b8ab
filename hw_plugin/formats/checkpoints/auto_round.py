"""AutoRound's checkpoints of integers, which it packs as GPTQ or AWQ does."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from hw_plugin.formats.checkpoints import awq, gptq
from hw_plugin.formats.checkpoints.published import Weights

_GPTQ_V2 = gptq, {"format": "gptq_v2"}
_PACKINGS: dict[str, tuple[ModuleType, dict[str, str]]] = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), (gptq, {})),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), _GPTQ_V2),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), (awq, {})),
}


def _packing(config: dict[str, Any]) -> str:
    # Older releases name only the kernel that they expect.
    older = "auto_round:awq" if "awq" in config.get("backend", "") else "auto"
    return config.get("packing_format") or older


def _schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the default and per-layer schemes, except 16-bit ones, which are stored as floats."""
    found = [config, *(config | own for own in (config.get("extra_config") or {}).values())]
    return [scheme for scheme in found if scheme["bits"] < 16]


def _as_packed(scheme: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    kept = {name: scheme[name] for name in ("bits", "group_size", "sym") if name in scheme}
    return kept | _PACKINGS[_packing(config)][1]


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    if (packing := _packing(config)) not in _PACKINGS:
        yield f"the {packing} packing"
        return
    for scheme in _schemes(config):
        if not (kind := scheme.get("data_type") or "int").startswith("int"):
            yield f"weights of type {kind}"
        yield from _PACKINGS[packing][0].unsupported(_as_packed(scheme, config))


def weights(stored: Weights, config: dict[str, Any], dtype: torch.dtype) -> Weights:
    usual, *others = (_as_packed(scheme, config) for scheme in _schemes(config))
    whole = usual | {"dynamic": dict(enumerate(others))}
    return _PACKINGS[_packing(config)][0].weights(stored, whole, dtype)
