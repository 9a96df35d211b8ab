"""Linear layers and embeddings on packed weights, which replace the loaded ones."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from hw_plugin.config import slow_paths
from hw_plugin.config.subclassing import extend
from hw_plugin.native import compression, formats, isas, library, ops, pages, quantized
from hw_plugin.native.formats import Format, Packed, Part


class PackedWeight(Tensor):
    """A packed weight with the original's shape and type. A direct read unpacks a copy."""

    parts: list[Part]
    original: nn.Parameter  # Emptied, but still holding what vLLM's loaders hang on it.
    _is_param = True  # So that a module takes it as a parameter, as when vLLM ties two tables.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, original: nn.Parameter, packed: Packed | list[Part]) -> PackedWeight:
        weight = Tensor._make_wrapper_subclass(cls, original.shape, dtype=original.dtype)
        is_whole = isinstance(packed, Packed)
        weight.parts = [Part(packed, original.shape[-2])] if is_whole else packed  # type: ignore[arg-type, assignment]
        weight.original = original
        return weight

    @property
    def packed(self) -> Packed:
        """The weight's only part. Only fused quantized weights can have more than one."""
        (part,) = self.parts
        return part.packed

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({tuple(self.shape)}, {self.dtype})"

    def rows(self, ids: Tensor) -> Tensor:
        return ops.packed_rows(self.packed, self.shape, ids, self.dtype)

    def some_outputs(self, x: Tensor, first: int, end: int, dtype: torch.dtype) -> Tensor:
        """Returns x @ self[first:end].T, and reads no panel that lies outside those rows."""
        parts, start, skipped = [], 0, 0
        for packed, outputs in self.parts:
            low, high, panel = max(first - start, 0), end - start, packed.format.panel_outputs
            if low < (high := min(high, outputs)):
                data = packed.data[low // panel : -(-high // panel)]
                parts.append(Part(packed._replace(data=data), high - low + low % panel))
                skipped += low % panel
            start += outputs
        return ops.linear_in_parts(x, parts, None, dtype)[:, skipped:]

    def unpack(self) -> Tensor:
        def matrix(packed: Packed, outputs: int) -> Tensor:
            shape = outputs, self.shape[-1]
            return ops.packed_rows(packed, shape, torch.arange(outputs), self.dtype)

        if self.dim() == 2:
            return torch.cat([matrix(*part) for part in self.parts])
        stacks = ([matrix(packed.at(i), n) for i in range(len(self))] for packed, n in self.parts)
        return torch.cat([*map(torch.stack, stacks)], 1)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError("A packed weight cannot be changed in place. Use reload_weights.")
        if func is torch.ops.aten.linear.default and not isinstance(args[0], cls):
            return ops.linear_in_parts(args[0], args[1].parts, *args[2:])
        if func is torch.ops.aten.detach.default:
            like = nn.Parameter(torch.empty(args[0].shape, dtype=args[0].dtype, device="meta"))
            return cls(like, args[0].parts)
        # vLLM compares tables once, as it loads them, to see whether it can share them.
        if func is not torch.ops.aten.equal.default:
            slow_paths.note(f"A weight is read outside its layer ({func}), and unpacked each time.")
        elif args[0].shape != args[1].shape:
            return False
        args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs or {}))
        return func(*args, **kwargs)


class PackedLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return ops.linear_in_parts(x, layer.weight.parts, bias)


class PackedEmbeddingMethod(UnquantizedEmbeddingMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        # The sums are float32 anyway, and logits rounded to bfloat16 tie and are off by up to 0.06.
        return ops.linear_in_parts(x, layer.weight.parts, bias, torch.float32)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        return layer.weight.rows(input_)


class _TiedEmbedding(nn.Embedding):
    """torch's own table, whose weight is tied to a head of vLLM's, as in Whisper."""

    def forward(self, input: Tensor) -> Tensor:
        is_packed = isinstance(self.weight, PackedWeight)
        return cast(PackedWeight, self.weight).rows(input) if is_packed else super().forward(input)


_PACKED_METHODS = {
    UnquantizedLinearMethod: PackedLinearMethod,
    UnquantizedEmbeddingMethod: PackedEmbeddingMethod,
}


def stored_type(weight: Tensor, halve: bool) -> torch.dtype:
    """Returns the type to store: with `halve`, float16 for float32 well within float16's range."""
    if not (halve and weight.dtype == torch.float32):
        return weight.dtype
    low, high = weight.aminmax()
    # Below the lower bound, typical values of the weight would be subnormal, and lose their bits.
    return torch.float16 if 2**-8 <= max(-low, high) <= 65504 else weight.dtype


def _format_for(weights: Tensor, halve: bool, decodes: bool = True) -> Format:
    plain = formats.choose(stored_type(weights, halve))
    return compression.smallest_format(weights, plain) if compression.is_wanted(decodes) else plain


def pack_stack(weights: Tensor, halve: bool) -> Packed:
    """Packs [count, outputs, inputs]: a matrix for each expert, or for each head."""
    format = _format_for(weights, halve)
    shape, dtype = format.spec(*weights.shape[1:])
    (stack,) = pages.allocate_all([((len(weights), *shape), dtype)])
    for weight, target in zip(weights, pages.spread(stack, len(weights)), strict=True):
        ops.pack(weight, Packed(target, format))
    return Packed(stack, format)


def pack_model(
    model: nn.Module, halve: bool = False, prefill_only: Collection[nn.Module] = ()
) -> None:
    """Packs every matrix, once however many layers share it, into one allocation.

    Those that were packed as they loaded are moved there.
    The modules in `prefill_only` never decode, so 12-bit weights would not speed them up.
    """
    layers: dict[Any, type] = {}
    # A packed row is spread over many cache lines, so a table that no head shares stays as it is.
    has_head = any(isinstance(module, ParallelLMHead) for module in model.modules())
    tables = () if has_head else prefill_only
    plain_tables = {t for t in tables if isinstance(t, VocabParallelEmbedding) and t.tp_size == 1}
    for module in model.modules():
        # Not getattr: vLLM's stand-in for a layer that it left out forwards that to the layer.
        method, weight = type(vars(module).get("quant_method")), module._parameters.get("weight")
        if isinstance(weight, PackedWeight):
            layers[module] = PackedLinearMethod
        elif method in _PACKED_METHODS and weight is not None and weight.dim() == 2:
            stays = module in plain_tables and stored_type(weight, halve) == weight.dtype
            if not stays:
                layers[module] = _PACKED_METHODS[method]
    decoding = {layer.weight for layer in layers if layer not in prefill_only}
    weights = dict.fromkeys(layer.weight for layer in layers)
    chosen: dict[Any, Format] = {}
    specs: list[tuple[Sequence[int], torch.dtype]] = []
    for held in weights:
        if isinstance(held, PackedWeight):
            specs += [(part.packed.data.shape, part.packed.data.dtype) for part in held.parts]
        else:
            chosen[held] = _format_for(held.data, halve, held in decoding)
            specs.append(chosen[held].spec(*held.shape))
    # Each takes its memory only when its turn comes, once the one before has been freed.
    memory, packed = map(pages.spread, pages.allocate_all(specs)), {}
    for held in weights:
        if isinstance(held, PackedWeight):
            held.parts = [
                Part(own._replace(data=next(memory).copy_(own.data)), n) for own, n in held.parts
            ]
            if held not in decoding and library.chosen_isa() not in isas.INTEGER_MATRICES:
                held.parts = [Part(quantized.in_pairs(own), n) for own, n in held.parts]
        else:
            out = Packed(next(memory), chosen[held])
            packed[held] = PackedWeight(held, ops.pack(held.data, out))
            held.data = held.new_empty(0)
        pages.give_back_freed()
    for layer, method in layers.items():
        is_table = isinstance(layer, VocabParallelEmbedding)
        layer.quant_method = PackedEmbeddingMethod() if is_table else method()
    for module in model.modules():
        for name, parameter in module._parameters.items():
            module._parameters[name] = packed.get(parameter, parameter)  # type: ignore[assignment]
        if type(module) is nn.Embedding and isinstance(module.weight, PackedWeight):
            extend(module, _TiedEmbedding)


def unpack_model(model: nn.Module) -> None:
    """Undoes pack_model."""
    module: Any
    plain_methods: dict[type, type] = {packed: plain for plain, packed in _PACKED_METHODS.items()}
    for module in model.modules():
        if method := plain_methods.get(type(getattr(module, "quant_method", None))):
            module.quant_method = method()
        for name, weight in module._parameters.items():
            if isinstance(weight, PackedWeight):
                weight.original.data = weight.unpack()
                module._parameters[name] = weight.original
