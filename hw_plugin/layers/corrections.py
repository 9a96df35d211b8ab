"""Steps that a model's makers take, and that vLLM's class for it leaves out."""

from typing import Any

from torch import nn


def _look_up_per_layer_embeddings(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ids = kwargs.get("input_ids")
    if ids is None or kwargs.get("per_layer_inputs") is not None:
        return None
    rows = model.model.get_per_layer_input_embeddings(ids)
    by_layer = rows.view(len(ids), model.config.num_hidden_layers, -1)
    return args, kwargs | {"per_layer_inputs": by_layer}


def _pass_head_bias(processor: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    head, hidden_states, *_ = args
    return head, hidden_states, getattr(head, "base_layer", head).bias  # LoRA wraps the head.


def prepare_model(model: Any) -> None:
    if type(model).__name__ == "Gemma3nForCausalLM":
        model.register_forward_pre_hook(_look_up_per_layer_embeddings, with_kwargs=True)
    if type(model).__name__ in ("PhiMoEForCausalLM", "Moondream3ForCausalLM"):
        model.logits_processor.register_forward_pre_hook(_pass_head_bias)
    if type(model).__name__ == "MiMoV2FlashForCausalLM":
        scale = getattr(model.config, "routed_scaling_factor", None) or 1.0
        for module in model.modules():
            if type(module).__name__ == "MiMoV2MoE":
                module.experts.router.routed_scaling_factor = scale
