"""Loads the weights that a checkpoint names or cuts otherwise than vLLM's class expects."""

import re
from collections import defaultdict

import torch
from torch import Tensor, nn

from hw_plugin.formats.checkpoints.published import Weights


def _olmo_hybrid(weights: Weights) -> Weights:
    """Renames the norms, and joins each convolution, which transformers saves in equal thirds."""
    thirds: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, weight in weights:
        if found := re.fullmatch(r"(.*\.)([qkv])_conv1d\.weight", name):
            parts = thirds[found[1]]
            parts[found[2]] = weight
            if len(parts) == 3:
                yield f"{found[1]}conv1d.weight", torch.cat([parts[part] for part in "qkv"])
            continue
        name = name.replace(".attention_layer_norm.", ".input_layernorm.")
        yield name.replace(".feedforward_layer_norm.", ".post_attention_layernorm."), weight


def _laguna(model: nn.Module, weights: Weights, loaded: set[str]) -> Weights:
    """Loads the routing biases itself, since vLLM's experts drop one that is stored among them."""
    parameters = dict(model.named_parameters())
    for name, weight in weights:
        bias = name.replace(".experts.e_score", ".experts.router.e_score")
        if bias != name and bias in parameters:
            parameters[bias].data.copy_(weight)
            loaded.add(bias)
        else:
            yield name, weight


def as_vllm_expects(model: nn.Module, weights: Weights, loaded: set[str]) -> Weights:
    """Returns the weights to give the model. Any that are loaded here are named in `loaded`."""
    if type(model).__name__ == "OlmoHybridForCausalLM":
        return _olmo_hybrid(weights)
    if type(model).__name__ == "LagunaForCausalLM":
        return _laguna(model, weights, loaded)
    return weights
