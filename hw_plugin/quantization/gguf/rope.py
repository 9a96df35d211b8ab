"""transformers' `rope_parameters`, from a GGUF file's keys and its tables of factors."""

import math
from typing import Any

import numpy as np

from hw_plugin.quantization.gguf.container import File, refuse_file


def _llama3(file: File, theta: float) -> dict[str, Any]:
    """The file has only what each frequency is divided by: 1 if it is high, and `factor` if low."""
    factors = file.tensors["rope_freqs.weight"].data.astype(float)
    factor, turns = factors.max(), theta ** -np.linspace(0, 1, len(factors), False) / (2 * math.pi)
    if factor == 1:
        return {}
    # Between those, this rises in a straight line with the turns that fit the original context.
    blend = (1 / factors - 1 / factor) / (1 - 1 / factor)
    candidates = [(8192.0, 4.0)]
    if (between := (blend > 0) & (blend < 1)).sum() > 1:
        slope, start = np.polyfit(turns[between], blend[between], 1)
        candidates.append((-slope / start, 1 - 1 / start))
    for context, high in candidates:
        if np.allclose(((round(context) * turns - 1) / (high - 1)).clip(0, 1), blend, atol=1e-3):
            return {
                "rope_type": "llama3",
                "factor": float(factor),
                "low_freq_factor": 1.0,
                "high_freq_factor": round(float(high), 3),
                "original_max_position_embeddings": round(context),
            }
    refuse_file(file.path, "its rope_freqs are not Llama 3's", "Use the original checkpoint")


def _yarn(file: File) -> dict[str, Any]:
    found = {
        "original_max_position_embeddings": file.get(".rope.scaling.original_context_length"),
        "beta_fast": file.get(".rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": file.get(".rope.scaling.yarn_beta_slow", 1.0),
        "truncate": file.get(".rope.scaling.yarn_truncate", file.architecture != "gpt-oss"),
    }
    if attention := file.get(".rope.scaling.yarn_attn_factor", None):
        found["attention_factor"] = attention
    if multiplier := file.get(".rope.scaling.yarn_log_multiplier", 0):
        scale = round(multiplier * (10 if file.architecture == "deepseek2" else 1), 6)
        found |= {"mscale": scale, "mscale_all_dim": scale}
    return found


def parameters(file: File) -> dict[str, Any]:
    theta, kind = file.get(".rope.freq_base", 10000.0), file.get(".rope.scaling.type", "none")
    found = {"rope_type": "default", "rope_theta": theta}
    if file.has("rope_factors_long.weight"):
        tables = {n: file.tensors[f"rope_factors_{n}.weight"] for n in ("long", "short")}
        context = file.get(".rope.scaling.original_context_length")
        found |= {f"{name}_factor": table.data.tolist() for name, table in tables.items()}
        return found | {"rope_type": "longrope", "original_max_position_embeddings": context}
    if file.has("rope_freqs.weight") and file.architecture != "gemma4":
        return found | _llama3(file, theta)
    if kind in ("linear", "yarn"):
        found |= {"rope_type": kind, "factor": file.get(".rope.scaling.factor")}
    return found | _yarn(file) if kind == "yarn" else found
