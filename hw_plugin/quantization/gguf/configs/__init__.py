"""The config.json that each of llama.cpp's architectures was converted from.

Where a file does not say something, these assume what llama.cpp does.
"""

from __future__ import annotations

from collections.abc import Callable

from hw_plugin.quantization.gguf.configs import (
    common,
    dense,
    encoders,
    experts,
    gemma,
    hybrids,
    keys,
)
from hw_plugin.quantization.gguf.configs.common import Config
from hw_plugin.quantization.gguf.container import File, refuse_file

_qwen = hybrids.qwen
# What each architecture adds to the settings that all of them have.
ARCHITECTURES: dict[str, Callable[[File, Config], Config]] = {
    "llama": dense.llama,
    "llama4": experts.llama4,
    "mistral3": dense.mistral3,
    "smollm3": dense.smollm3,
    **dict.fromkeys(("qwen2", "qwen2vl"), _qwen("qwen2", "Qwen2ForCausalLM")),
    "qwen2moe": _qwen("qwen2_moe", "Qwen2MoeForCausalLM"),
    **dict.fromkeys(("qwen3", "qwen3vl"), _qwen("qwen3", "Qwen3ForCausalLM")),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen("qwen3_moe", "Qwen3MoeForCausalLM")),
    "qwen3next": _qwen("qwen3_next", "Qwen3NextForCausalLM"),
    "qwen35": _qwen("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen35moe": _qwen("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "gemma": gemma.gemma,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3n": gemma.gemma3n,
    "gemma4": gemma.gemma4,
    "phi2": dense.phi2,
    "phi3": dense.phi3,
    "phimoe": experts.phimoe,
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), hybrids.granite),
    "gpt-oss": experts.gpt_oss,
    "deepseek2": experts.deepseek2,
    "glm4": dense.glm4,
    "glm4moe": experts.glm4_moe,
    "minimax-m2": experts.minimax,
    "command-r": dense.command_r,
    "cohere2": dense.cohere2,
    "ernie4_5": dense.ernie,
    "ernie4_5-moe": experts.ernie_moe,
    "olmo": dense.olmo,
    "olmo2": dense.olmo2,
    "olmoe": experts.olmoe,
    "apertus": dense.apertus,
    "gpt2": dense.gpt2,
    "gptneox": dense.gpt_neox,
    "bloom": dense.bloom,
    **dict.fromkeys(("lfm2", "lfm2moe"), hybrids.lfm2),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), hybrids.nemotron_h),
    "falcon-h1": hybrids.falcon_h1,
    "mamba2": hybrids.mamba2,
    "jamba": hybrids.jamba,
    "bert": encoders.bert,
    "nomic-bert": encoders.nomic,
    "gemma-embedding": encoders.embedding_gemma,
}
# llama.cpp's numbers, with sentence-transformers' names.
POOLING = {0: None, 1: "mean_tokens", 2: "cls_token", 3: "lasttoken"}
_RANK = 4
# The decoders that vLLM can run with every token seeing every other.
_BIDIRECTIONAL = ("llama", "mistral", "qwen2", "qwen3", "apertus")


def is_classifier(config: Config) -> bool:
    return config["architectures"][0].endswith("ForSequenceClassification")


def _direction(file: File, own: Config) -> Config:
    model_type = own["model_type"]
    keys.expect(file, ".pooling_type", *POOLING, *[_RANK] * is_classifier(own))
    if file.architecture in encoders.ARCHITECTURES:
        keys.expect(file, ".attention.causal", False)
    elif model_type not in _BIDIRECTIONAL or not file.get(".pooling_type", 0):
        keys.expect(file, ".attention.causal", True)
    elif not file.get(".attention.causal", True):
        return {"is_causal": False}
    return {}


def text_config(file: File) -> Config:
    if file.architecture == "clip":
        refuse_file(
            file.path, "it is only a vision tower", "Serve the model's file that is beside it"
        )
    if file.architecture not in ARCHITECTURES:
        cause = f"its architecture, {file.architecture}, is not one of {', '.join(ARCHITECTURES)}"
        refuse_file(file.path, cause, "Use the original checkpoint")
    config = common.settings(file)
    own = ARCHITECTURES[file.architecture](file, config)
    own |= encoders.qwen3_scores(file) if encoders.is_qwen3_reranker(file) else {}
    config |= own | _direction(file, own)
    keys.refuse_unread(file, config)
    return config
