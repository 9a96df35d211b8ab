"""The modules of sentence-transformers that come before and after pooling."""

from __future__ import annotations

import io
from collections.abc import Iterable

import safetensors.torch
import torch
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.pooler.activations import PoolerNormalize
from vllm.transformers_utils.config import get_sentence_transformers_module_file
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from hw_plugin.config.features import refuse
from hw_plugin.features.sentence_transformers import settings
from hw_plugin.features.sentence_transformers.settings import Module


def activation(path: str | None) -> nn.Module:
    """Builds one of torch's activations. Refuses others, so a checkpoint cannot import code."""
    package, _, name = (path or "torch.nn.Identity").rpartition(".")
    if not package.startswith("torch.") or name not in ("Identity", *nn.modules.activation.__all__):
        settings.refuse_parts(f"the activation {path}")
    return getattr(nn, name)()


class _Dense(nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.saved, config = module, module.config
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        self.activation_function = activation(config.get("activation_function"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class _LayerNorm(nn.Sequential):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self.saved, self.norm = module, nn.LayerNorm(module.config["dimension"])


class Truncate(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self._size]


class PerToken(nn.Module):
    """A pooling with layers before it."""

    def __init__(self, layers: nn.Module, pooling: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.layers, self.pooling, self._dtype = layers, pooling, dtype

    def forward(self, hidden_states: Tensor, pooling_metadata: object) -> Tensor:
        return self.pooling(self.layers(hidden_states.to(self._dtype)), pooling_metadata)


def _weights(module: Module, model: ModelConfig) -> dict[str, Tensor]:
    def read(name: str) -> bytes | None:
        path = get_sentence_transformers_module_file(model.model, module.folder, name)
        return get_hf_file_bytes(path, model.model, model.revision)

    if data := read("model.safetensors"):
        return safetensors.torch.load(data)
    data = read("pytorch_model.bin")
    return torch.load(io.BytesIO(data), "cpu", weights_only=True) if data else {}


def build(module: Module, model: ModelConfig) -> nn.Module:
    """Returns the layer for a Dense, LayerNorm or Normalize module, with no weights yet."""
    if module.kind == "Normalize":
        return PoolerNormalize()
    layer = _Dense(module) if module.kind == "Dense" else _LayerNorm(module)
    return layer.to(model.head_dtype).requires_grad_(False).eval()


def load_weights(layers: Iterable[nn.Module], model: ModelConfig) -> None:
    """Fills those of these layers that `build` made, from the checkpoint."""
    for layer in layers:
        if isinstance(layer, _Dense | _LayerNorm):
            try:
                layer.load_state_dict(_weights(layer.saved, model))
            except RuntimeError:
                what = (
                    f"a checkpoint whose {layer.saved.folder} lacks the weights of its config.json"
                )
                refuse([(True, what, "Download or save it again")])
