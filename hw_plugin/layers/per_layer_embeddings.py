"""Gemma 3n's per-layer embeddings, which vLLM's text-only class loads and never looks up."""

from typing import Any

from torch import nn


def _look_up(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ids = kwargs.get("input_ids")
    if ids is None or kwargs.get("per_layer_inputs") is not None:
        return None
    rows = model.model.get_per_layer_input_embeddings(ids)
    by_layer = rows.view(len(ids), model.config.num_hidden_layers, -1)
    return args, kwargs | {"per_layer_inputs": by_layer}


def prepare_model(model: nn.Module) -> None:
    if type(model).__name__ == "Gemma3nForCausalLM":
        model.register_forward_pre_hook(_look_up, with_kwargs=True)
