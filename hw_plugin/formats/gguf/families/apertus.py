"""Apertus."""

import torch
from torch import Tensor

from hw_plugin.formats.gguf.architecture import Architecture
from hw_plugin.formats.gguf.container import File
from hw_plugin.formats.gguf.names import table
from hw_plugin.formats.gguf.settings import Config, named, per_layer

TITLE = "Apertus"


def _apertus(file: File, config: Config) -> Config:
    return named("apertus", "ApertusForCausalLM") | {"hidden_act": "xielu"}


def _activations(file: File, config: Config) -> dict[str, Tensor]:
    """Returns the parameters of each layer's xIELU, which the file has among its keys."""
    return {
        f"model.layers.{number}.mlp.act_fn.{name}": torch.tensor(
            [value] if name.startswith("alpha") else value
        )
        for name in ("alpha_p", "alpha_n", "beta", "eps")
        for number, value in enumerate(per_layer(file, f"xielu.{name}"))
    }


_NAMES = table("attn_norm=attention_layernorm ffn_norm=feedforward_layernorm")
ARCHITECTURES = {"apertus": Architecture(_apertus, _NAMES, more_weights=_activations)}
