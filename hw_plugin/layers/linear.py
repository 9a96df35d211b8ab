"""Linear layers and embeddings on packed weights, which replace the loaded ones."""

import ctypes
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from hw_plugin import slow_paths
from hw_plugin.native import ops, pages


class PackedWeight(Tensor):
    """Has the weight's shape and type. Code that reads it directly gets an unpacked copy."""

    packed: Tensor
    original: nn.Parameter  # Emptied, but still holding what vLLM's loaders hang on it.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, original: nn.Parameter, packed: Tensor) -> "PackedWeight":
        weight = Tensor._make_wrapper_subclass(cls, original.shape, dtype=original.dtype)
        weight.packed, weight.original = packed, original
        return weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({tuple(self.shape)}, {self.dtype})"

    def unpack(self) -> Tensor:
        return ops.packed_rows(self.packed, self.shape, torch.arange(self.shape[0]))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("A packed weight cannot be changed in place. Use reload_weights.")
        slow_paths.note(f"A weight is read outside its layer ({func}), and unpacked each time.")
        args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs or {}))
        return func(*args, **kwargs)


class PackedLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = layer.weight
        return ops.linear(x, weight.packed, weight.shape[0], bias)


class PackedEmbeddingMethod(UnquantizedEmbeddingMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = layer.weight
        # The sums are float32 anyway, and logits rounded to bfloat16 tie and are off by up to 0.06.
        return ops.linear(x, weight.packed, weight.shape[0], bias, torch.float32)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        return ops.packed_rows(layer.weight.packed, layer.weight.shape, input_)


_PACKED_METHODS = {
    UnquantizedLinearMethod: PackedLinearMethod,
    UnquantizedEmbeddingMethod: PackedEmbeddingMethod,
}


def pack_model(model: nn.Module) -> None:
    """Packs every unquantized matrix, once however many layers share it, into one allocation."""
    layers: list[Any] = [
        module
        for module in model.modules()
        # Not getattr: vLLM's stand-in for a layer that it left out forwards that to the layer.
        if type(vars(module).get("quant_method")) in _PACKED_METHODS
        and module.get_parameter("weight").dim() == 2
    ]
    weights = list(dict.fromkeys(layer.weight for layer in layers))
    targets = pages.allocate_all([(ops.packed_shape(w), w.dtype) for w in weights])
    packed = {}
    for weight, target in zip(weights, targets, strict=True):
        packed[weight] = PackedWeight(weight, ops.pack(weight.data, target))
        weight.data = weight.new_empty(0)
        # malloc would keep the freed weights, and the model would be resident twice.
        ctypes.CDLL(None).malloc_trim(0)
    for layer in layers:
        layer.quant_method = _PACKED_METHODS[type(layer.quant_method)]()
    for module in model.modules():
        for name, parameter in module._parameters.items():
            module._parameters[name] = packed.get(parameter, parameter)  # type: ignore[assignment]


def unpack_model(model: nn.Module) -> None:
    """Undoes pack_model."""
    plain_methods = {packed: plain for plain, packed in _PACKED_METHODS.items()}
    for module in model.modules():
        if method := plain_methods.get(type(getattr(module, "quant_method", None))):
            module.quant_method = method()
        for name, weight in module._parameters.items():
            if isinstance(weight, PackedWeight):
                weight.original.data = weight.unpack()
                module._parameters[name] = weight.original
