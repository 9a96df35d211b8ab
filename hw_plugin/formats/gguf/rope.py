"""transformers' `rope_parameters`, from a GGUF file's keys and its tables of factors."""

import math
from typing import Any

import numpy as np

from hw_plugin.formats.gguf import keys
from hw_plugin.formats.gguf.container import File, refuse_file


def _llama3(file: File, theta: float) -> dict[str, Any]:
    """Recovers Llama 3's RoPE scaling from the file's divisors, which are all that it has.

    A high frequency is divided by 1, and a low one by `factor`.
    """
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


def original_context(file: File) -> int:
    return file.get(".rope.scaling.original_context_length", 0) or file.get(".context_length")


def _yarn(file: File, factor: float) -> dict[str, Any]:
    found = {
        "original_max_position_embeddings": original_context(file),
        "beta_fast": file.get(".rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": file.get(".rope.scaling.yarn_beta_slow", 1.0),
        "truncate": file.get(".rope.scaling.yarn_truncate", file.architecture != "gpt-oss"),
    }
    # DeepSeek scales the scores, and not the rotary part alone.
    if file.architecture in ("deepseek2", "deepseek32", "glm-dsa"):
        scale = round(file.get(".rope.scaling.yarn_log_multiplier") * 10, 6)
        return found | {"mscale": scale, "mscale_all_dim": scale}
    growth, multiplier = 0.1 * math.log(factor), file.get(".rope.scaling.yarn_log_multiplier", 0)
    attention = file.get(".rope.scaling.yarn_attn_factor", 0) or (1 + growth) / (
        1 + multiplier * growth
    )
    return found | {"attention_factor": attention * file.get(".rope.scaling.attn_factor", 1.0)}


def _longrope(file: File) -> dict[str, Any]:
    found = {"rope_type": "longrope", "original_max_position_embeddings": original_context(file)}
    for name in ("long", "short"):
        found[f"{name}_factor"] = file.tensors[f"rope_factors_{name}.weight"].data.tolist()
    # vLLM's own models read the first two, and transformers' read the last.
    scales = "long_mscale", "short_mscale", "attention_factor"
    return found | dict.fromkeys(scales, file.get(".rope.scaling.attn_factor", 1.0))


def parameters(file: File) -> dict[str, Any]:
    # A factor with no type is from before there was any type but linear.
    theta, kind = file.get(".rope.freq_base", 10000.0), file.get(".rope.scaling.type", "linear")
    keys.expect(file, ".rope.scaling.type", "none", "default", "linear", "yarn", "longrope")
    found = {"rope_type": "default", "rope_theta": theta}
    if file.has("rope_factors_long.weight"):
        return found | _longrope(file)
    if file.has("rope_freqs.weight") and not file.architecture.startswith("gemma4"):
        return found | _llama3(file, theta)
    factor = file.get(".rope.scaling.factor", file.get(".rope.scale_linear", 0))
    if kind in ("none", "default") or factor in (0, 1):
        return found
    if kind == "yarn":
        return found | {"rope_type": "yarn", "factor": factor} | _yarn(file, factor)
    return found | {"rope_type": "linear", "factor": factor}
