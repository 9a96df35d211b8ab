"""Runs a model's pooler on our kernels, so that a text's result does not depend on its batch.

Lowering torch's operators one by one costs more than a short text's whole forward pass. So
picking or averaging tokens, and an ordinary embedder's head, are not lowered: they only copy, or
call kernels directly.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.pooler import DispatchPooler
from vllm.model_executor.layers.pooler.activations import PoolerNormalize
from vllm.model_executor.layers.pooler.seqwise import (
    CLSPool,
    EmbeddingPoolerHead,
    LastPool,
    MeanPool,
    SequencePooler,
)
from vllm.v1.pool.metadata import PoolingMetadata

from hw_plugin.config.subclassing import extend
from hw_plugin.graph.eager import LoweredForward
from hw_plugin.native import ops
from hw_plugin.native.formats import Packed


class _Mean(MeanPool):
    def forward(self, hidden_states: Tensor, pooling_metadata: PoolingMetadata) -> Any:
        cursor = pooling_metadata.get_pooling_cursor()
        if cursor.is_partial_prefill():
            return super().forward(hidden_states, pooling_metadata)  # It raises.
        return ops.segment_means(hidden_states, cursor.prompt_lens_cpu)


class _Normalize(PoolerNormalize):
    def forward_chunk(self, pooled_data: Tensor) -> Tensor:
        return ops.normalize(pooled_data)


class _PackedLinear(nn.Linear):
    """An nn.Linear that keeps its packed weight, which would otherwise be packed on every call."""

    packed: Packed

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear(input, self.packed, self.out_features, self.bias)


def _poolers(model: nn.Module) -> list[Any]:
    """Returns the poolers, which vLLM keeps by task in a dict that `modules()` does not search."""
    pooler = model.pooler
    return [*pooler.poolers_by_task.values()] if type(pooler) is DispatchPooler else [pooler]


def _to_lower(module: Any) -> list[nn.Module]:
    """Returns the parts of a pooler that compute with torch's operators."""
    if type(module) in (CLSPool, LastPool, MeanPool) or (
        type(module) is EmbeddingPoolerHead
        and module.projector is None
        and type(module.activation) is PoolerNormalize
    ):
        return []
    if type(module).forward is SequencePooler.forward:
        parts = module.pooling, module.head
        if all(isinstance(part, nn.Module) for part in parts):
            return [found for part in parts for found in _to_lower(part)]
    return [module]


def modules(model: nn.Module) -> Iterator[nn.Module]:
    """Returns the model's modules, with those of its poolers."""
    return nn.ModuleList([model, *_poolers(model)]).modules()


def prepare_model(model: nn.Module) -> None:
    for pooler in _poolers(model):
        for module in _to_lower(pooler):
            extend(module, LoweredForward)
    mixins: dict[type, type] = {MeanPool: _Mean, PoolerNormalize: _Normalize}
    for module in modules(model):
        if mixin := mixins.get(type(module)):
            extend(module, mixin)


def pack_heads(model: nn.Module) -> None:
    """Keeps a packed copy of the weights in torch's own layers. Call it whenever they change."""
    for module in modules(model):
        is_ours = type(module) is nn.Linear or isinstance(module, _PackedLinear)
        if is_ours and type(module.weight) is nn.Parameter and module.weight.numel():
            extend(module, _PackedLinear).packed = ops.pack(module.weight.data)
