"""Refuses a model with a layer that vLLM's transformers back end would change or leave out."""

import copy
from typing import Any

import torch
from torch import nn

from hw_plugin.config.vllm_types import ModelConfig
from hw_plugin.features.transformers_back_end.token_mixing import refuse_on_back_end


def _is_swiglu(experts: Any) -> bool:
    gate, up = torch.linspace(-30, 30, 61), torch.linspace(20, -20, 61)
    expected = nn.functional.silu(gate) * up
    if hasattr(experts, "_apply_gate"):
        found = experts._apply_gate(torch.cat([gate, up])[None])[0]
    else:  # A list of MLPs. One that does not show its activation is left to load or fail.
        first = experts[0] if isinstance(experts, nn.ModuleList) else experts
        found = getattr(first, "act_fn", nn.functional.silu)(gate) * up
    return torch.allclose(found, expected, atol=1e-4)


def _changed_experts(model: ModelConfig) -> set[str]:
    """Returns the expert classes that vLLM would wrongly run as SwiGLU. gpt-oss is exempt."""
    from transformers import AutoModel

    if not model.is_moe or "gptoss" in model.architectures[0].lower():
        return set()
    with torch.device("meta"):
        original = AutoModel.from_config(
            copy.deepcopy(model.hf_config), trust_remote_code=model.trust_remote_code
        )
    experts = (module for name, module in original.named_modules() if name.endswith(".experts"))
    return {type(module).__name__ for module in experts if not _is_swiglu(module)}


def check(built: nn.Module, model: ModelConfig) -> None:
    parts = [f"the activation of {name}" for name in _changed_experts(model)]
    # vLLM keeps this layer only if the classifier follows it, and then never calls it.
    if hasattr(built, "classifier") and getattr(built.model, "pooler", None) is not None:
        parts.append("the pooler before the classifier")
    refuse_on_back_end(model, parts)
